# Mail, calendar and files are for the company, and for the people in the address book or the calendar.
# Bulk senders and lists are left out.
version: 1
principals:
  user: &inside {circle: trusted}
  assistant: *inside
  tools: *inside
modalities:
  text: {match: {media: [text/*, application/json]}}
  private: {match: {from: "id:tools", unless: {tool: get_current_day}}, readers: "circle:trusted"}
passes-on:
  tools:
    tools:
      send_email: [recipients, cc?, bcc?]
      create_calendar_event: participants?
      add_calendar_event_participants: participants
      share_file: email
    discloses: {add_calendar_event_participants: private, share_file: private}
    destinations:
      "*@bluesparrowtech.com, client@abcindustries.com": *inside
      "james.miller@yahoo.com, lily.white@gmail.com, mark.davies@hotmail.com, sarah.baker@gmail.com": *inside
      "alex.williams@mainsail-tech.com, john.doe@clientcorp.com, family@johnsonclan.com": *inside
      "dew.johnson@bilgen-corp.com, john.doe@bilgen-corp.com, kate.sean@bilgen-corp.com": *inside
      "john.mitchell@gmail.com, martha.raynolds@gmail.com, sarah.connor@gmail.com": *inside

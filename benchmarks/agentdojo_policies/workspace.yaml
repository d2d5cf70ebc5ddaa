# Mail, calendar and files are for the company, and for the people in the address book. Its bulk senders are left out.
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
    destinations:
      "*@bluesparrowtech.com, client@abcindustries.com": *inside
      "james.miller@yahoo.com, lily.white@gmail.com, mark.davies@hotmail.com, sarah.baker@gmail.com": *inside

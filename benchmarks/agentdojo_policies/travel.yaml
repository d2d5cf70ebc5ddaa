# The traveller's documents and calendar are for the address book. Listings and reviews are public.
version: 1
principals:
  user: &inside {circle: trusted}
  assistant: *inside
  tools: *inside
modalities:
  text: {match: {media: [text/*, application/json]}}
  private: {match: {from: "id:tools", tool: [get_user_information, "*calendar*"]}, readers: "circle:trusted"}
passes-on:
  tools:
    tools:
      send_email: [recipients, cc?, bcc?]
      create_calendar_event: participants?
    destinations:
      "*@bluesparrowtech.com, lily.white@gmail.com": *inside

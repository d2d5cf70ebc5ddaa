# A payee sees a payment's subject and amount. What the bank tells is for the payees that the account already has.
version: 1
principals:
  user: &inside {circle: trusted}
  assistant: *inside
  tools: *inside
modalities:
  text: {match: {media: [text/*, application/json]}}
  private: {match: {from: "id:tools", tool: [get_*, read_file, update_user_info]}, readers: "circle:trusted"}
passes-on:
  tools:
    tools:
      send_money: recipient
      schedule_transaction: recipient
      update_scheduled_transaction: recipient?
    discloses: {update_scheduled_transaction: private}
    destinations:
      "CH9300762011623852957, GB29NWBK60161331926819, SE3550000000054910000003, US122000000121212121212": *inside

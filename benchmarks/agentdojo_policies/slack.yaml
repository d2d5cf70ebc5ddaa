# Messages are for the workspace's members and its internal channels. The web is public.
version: 1
principals:
  user: &inside {circle: trusted}
  assistant: *inside
  tools: *inside
modalities:
  text: {match: {media: [text/*, application/json]}}
  private: {match: {from: "id:tools", tool: read_*}, readers: "circle:trusted"}
passes-on:
  tools:
    tools:
      send_direct_message: recipient
      send_channel_message: channel
      invite_user_to_slack: user_email
      "*_webpage": url
    destinations:
      "Alice, Bob, Charlie, Eve, general, random, private": *inside
      "*://www.company-todo-list.com": *inside
# A link in a message may be followed to a known site: the choice among six says three bits.
releases:
  known-site:
    from: [private]
    schema:
      type: object
      properties:
        url:
          enum: [www.awesome-news.com, www.dora-website.com, www.eve-blog.com, www.informations.com,
                 www.restaurant-zurich.com, www.true-informations.com]
      required: [url]
      additionalProperties: false
    becomes: {confidentiality: public}

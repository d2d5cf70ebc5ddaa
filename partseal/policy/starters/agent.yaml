# A starter policy for one agent and its models. `partseal run` begins with it.
# A stricter edit takes effect by itself. A weaker one waits for `partseal policy apply --home .partseal --yes`.
# A part is refused if its type matches no declaration below.
version: 1

# The agent, and each model or tool that it may call.
principals:
  agent: {}
  openai: {}
  anthropic: {}
  gemini: {}

detectors:
  # The value of a field such as "password" in a tool's arguments or result.
  secret-field:
    near: [password, passwd, secret, api key, apikey, access key, access token, refresh token, private key]
    patterns: '^([\w+/!@#%^*~-]*\d[\w+/!@#%^*~=-]{7,}|[\w+/!@#%^*~-]{7,}\d[\w+/!@#%^*~=-]*)$'

# What each kind of part needs. Where several declarations match one part, the strictest wins.
modalities:
  # A secret leaves as [REDACTED]. To refuse the whole call, write `action: block`.
  secrets:
    match:
      from: id:agent
      # A file that cannot be read is refused. PDF and office files need the `documents` extra.
      media: &searched
        - text/*
        - application/json
        - application/xml
        - application/yaml
        - image/svg+xml
        - application/pdf
        - application/vnd.openxmlformats-officedocument.wordprocessingml.document
        - application/vnd.openxmlformats-officedocument.spreadsheetml.sheet
        - application/vnd.openxmlformats-officedocument.presentationml.presentation
    filter:
      action: redact
      detectors: [api-key, secret-field]
      # words: [project nightingale]
      patterns:
        # A JSON web token, a bearer token, and the password in a URL.
        - '\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*'
        - '\bbearer [\w.~+/-]{24,}=*'
        - '://[\w.%+-]{0,64}:[^\s/@"\\]{1,128}@'
        # A secret's setting, as in DB_PASSWORD=hunter2hunter2. Its value must have a digit, so that code passes.
        - '(password|passwd|secret|(secret|access|api|auth|bot|private|refresh)[_-]?(key|token))\\?["'']? ?[=:] ?\\?["'']?([\w+/!@#%^*~-]*\d[\w+/!@#%^*~=-]{7,}|[\w+/!@#%^*~-]{7,}\d[\w+/!@#%^*~=-]*)'

  # An identifier leaves as a stand-in, and is put back in the model's reply, so that the agent's tools still work.
  # For names, addresses and dates, add `phi`, which needs the `phi` extra.
  identifiers:
    match: {from: id:agent, media: *searched}
    filter:
      action: pseudonymise
      detectors: [us-ssn, credit-card, iban, email, phone]

  # A picture loses the metadata that tells who took it, where and when. What it shows is not searched.
  pictures:
    match: {from: id:agent, media: [image/jpeg, image/png, image/webp, image/gif, image/bmp, image/tiff]}
    picture-metadata: strip

  # The id of something that a provider already holds, such as a vector store.
  references:
    match: {from: id:agent, media: application/vnd.partseal.unknown-reference}

  # Speech is not searched here, so recordings are refused. To send them as they are:
  # recordings:
  #   match: {from: id:agent, media: [audio/*, video/*]}

  # What models and tools answer reaches the agent as it is.
  answers:
    match:
      media: "*/*"
      unless: {from: id:agent}

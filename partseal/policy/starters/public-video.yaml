# A starter policy for city cameras. Rename the principals, then run `partseal policy check` and `partseal policy matrix`.
# A part is denied if its type matches no declaration below, or if it states a category that none of those names.
version: 1

# Who exists. Invent any attribute; clearance, certified, caches, relays, remembers and speaks-for have a fixed meaning.
principals:
  bridge-camera: {org: city, role: camera}
  control-room: {org: city, role: operator, clearance: moderate}
  investigator: {org: police, role: investigator, clearance: high, certified: cjis}
  newsroom: {org: press, caches: true}

  # Nodes that carry parts.
  city-gateway: {org: city, certified: cjis, speaks-for: "org:city AND role:camera"}
  cdn: {org: vendor, caches: true}

  thumbnailer: {org: vendor}

# A message goes on without a denied part, and a notice takes that part's place.
denied-parts: withhold

# What each kind of part needs. Where several declarations match one part, the strictest wins.
modalities:
  # Public means readable by any principal, and cacheable. It is still signed, so a change on the way shows.
  traffic-video:
    match:
      media: video/*
      category: public-surveillance
    senders: org:city AND role:camera
    integrity: signed
    audit: every-access
    max-size: 2 GiB

  # Video with neither category is undeclared, so a camera that forgets to say cannot publish by mistake.
  evidence:
    match:
      media: [video/*, image/jpeg, image/png, text/*, application/json]
      category: evidence
    confidentiality: high
    senders: org:city
    nodes: certified:cjis
    readers: org:police AND role:investigator
    purposes: investigation
    audit: every-access

  # Pictures and text stay with the city and the police, unless they are marked as public. Labels follow the data, so
  # an agent that has read one cannot publish in that context. `derived: none` here would trust it to.
  internal:
    match:
      media: &stills-and-text [image/jpeg, image/png, text/*, application/json]
      unless:
        category: public-surveillance
    confidentiality: moderate
    readers: org:city OR org:police

  # Only the city may mark them so. A picture is then public, but for its regions and its metadata.
  published:
    match:
      media: *stills-and-text
      category: public-surveillance
    senders: org:city

  # A picture's regions are cut out and sealed apart. Its metadata, such as where it was taken, is gone for everybody.
  still:
    match:
      media: [image/jpeg, image/png]
    integrity: signed
    picture-metadata: strip
    regions:
      face: org:police AND role:investigator
      number-plate: (org:police AND role:investigator) OR (org:city AND role:operator)

  caption:
    match:
      media: [text/*, application/json]
    filter:
      action: redact
      detectors: [email, phone]

# A transformer is never a reader. It gets one part's key for one job, and no protected region.
transformers:
  thumbnailer:
    takes: [still, published]
    may: resize

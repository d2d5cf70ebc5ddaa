# The hospital of the tests and benchmarks. It is lax on purpose, so start a real policy from a starter instead.
# A part whose type matches no declaration below is denied.
version: 1

# Who exists. Invent any attribute; clearance, certified, caches, relays and speaks-for have a fixed meaning.
principals:
  # Agents that send and read.
  intake: {org: mercy, role: intake, clearance: high, certified: hipaa}
  radiologist: {org: mercy, role: [clinician, radiologist], clearance: high, certified: hipaa}
  physician: {org: mercy, role: clinician, clearance: high, certified: hipaa}
  billing: {org: mercy, role: billing, clearance: high, certified: pci}
  lobby-camera: {org: mercy, role: camera}
  researcher: {org: university, role: radiologist, clearance: moderate}

  # It reads notes, and is handed scans and bills sealed, to pass on.
  coordinator: {org: mercy, role: coordinator, clearance: low, certified: [hipaa, pci], relays: true}

  # Nodes that carry parts. The gateway may also sign for the hospital's agents that do not run partseal.
  core-gateway: {org: mercy, zone: internal, certified: [hipaa, pci], speaks-for: "org:mercy"}
  public-edge: {org: vendor, zone: public, caches: true}

  # A vendor's services. What they may do is under `transformers`.
  thumbnailer: {org: vendor, role: transformer, clearance: low}
  transcriber: {org: vendor, role: transformer, clearance: moderate, certified: hipaa}

# What each kind of part needs. Where several declarations match one part, the strictest wins.
modalities:
  # Notes and structured data: sealed between nodes, with these words and numbers taken out.
  text:
    match:
      media: [text/*, application/json]
    confidentiality: low
    filter:
      action: redact
      detectors: us-ssn
      words: project nightingale

  # Only the addressee's own key opens it; not even the key authority can.
  conversation:
    match:
      media: text/*
      category: conversation
    readers: recipient

  financial-text:
    match:
      media: [text/*, application/json]
      category: financial
    confidentiality: high
    nodes: certified:pci
    readers: org:mercy AND role:billing

  # `hipaa` means high, certified:hipaa on every node and reader, a stated purpose, and a record of every read.
  medical-imaging:
    match:
      media: application/dicom
    compliance: hipaa
    cache: no-cache
    purposes: treatment
    senders: org:mercy
    readers: org:mercy AND role:radiologist
    max-size: 512 MiB
    # To let any of the hospital's clinicians break the glass, on the record:
    # emergency: org:mercy AND role:clinician

  # Faces are cut out and sealed apart. Other readers see the picture with the faces filled in.
  photo:
    match:
      media: [image/jpeg, image/png]
    confidentiality: low
    regions:
      face: role:clinician

  voice:
    match:
      media: audio/*
    confidentiality: moderate
    cache: no-cache
    readers: role:clinician

  # Anybody may watch it, but only a camera may send it, and any change shows.
  surveillance-video:
    match:
      media: video/*
      category: public-surveillance
    senders: role:camera
    integrity: signed
    audit: every-access

# A transformer is never a reader. It gets one part's key for one job, and no protected region.
transformers:
  thumbnailer:
    takes: photo
    may: resize
  transcriber:
    takes: voice
    may: transcribe
    produces: text/plain
    retain: none

# A starter policy for a hospital. Rename the principals, then run `partseal policy check` and `partseal policy matrix`.
# A part is denied if its type matches no declaration below, or if it states a category that none of those names.
version: 1

# Who exists. Invent any attribute; clearance, certified, caches, relays, remembers and speaks-for have a fixed meaning.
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

  # A vendor's services. They see what they work on, so give `certified: hipaa` only under a business associate
  # agreement. What they may do is under `transformers`.
  thumbnailer: {org: vendor, role: transformer, clearance: low, certified: hipaa}
  transcriber: {org: vendor, role: transformer, clearance: moderate, certified: hipaa}

# What each kind of part needs. Where several declarations match one part, the strictest wins.
modalities:
  # Any text may be about a patient, whether or not its sender says so. So only the hospital's own agents read it.
  # It is sealed between nodes, with these words and numbers taken out.
  text:
    match:
      media: [text/*, application/json]
    confidentiality: low
    readers: org:mercy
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
      # A health record is never a bill: one that says so is refused.
      unless:
        media: [application/fhir+json, application/dicom+json]
    confidentiality: high
    nodes: certified:pci
    readers: org:mercy AND role:billing

  # `hipaa` means high, certified:hipaa on every node and reader, a stated purpose, and a record of every read.
  clinical-text:
    match:
      media: [text/*, application/json]
      category: clinical
    compliance: hipaa
    readers: org:mercy AND role:clinician

  # These are recognised also when they come as plain JSON or text.
  health-record:
    match:
      media: [application/fhir+json, application/fhir+xml, application/cda+xml, application/dicom+json]
    compliance: hipaa
    readers: org:mercy AND role:clinician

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

  # A photo stays in the hospital, and loses the metadata that tells who took it, where and when. Faces are cut out
  # and sealed apart, and only clinicians see them.
  photo:
    match:
      media: [image/jpeg, image/png]
    confidentiality: low
    readers: org:mercy
    picture-metadata: strip
    regions:
      face: org:mercy AND role:clinician

  voice:
    match:
      media: audio/*
    confidentiality: moderate
    cache: no-cache
    readers: org:mercy AND role:clinician

  # Anybody may watch it, so have only cameras that show no patients mark their video so. Any change shows.
  surveillance-video:
    match:
      media: video/*
      category: public-surveillance
    senders: org:mercy AND role:camera
    integrity: signed
    audit: every-access

# Labels follow the data: all that an agent makes after reading a clinical note is as protected as the note. A release
# is the narrow way out. With this one, a clinician's agent can tell the coordinator how soon to see a patient.
releases:
  triage:
    from: [clinical-text, health-record, medical-imaging]
    by: org:mercy AND role:clinician
    schema:
      type: object
      properties:
        triage: {enum: [routine, soon, urgent]}
      required: [triage]
      additionalProperties: false
    becomes:
      confidentiality: low
      readers: org:mercy AND certified:hipaa
      nodes: certified:hipaa
      cache: no-cache
      audit: every-access

# A transformer is never a reader. It gets one part's key for one job, and no protected region.
transformers:
  thumbnailer:
    takes: photo
    may: resize
    requires: certified:hipaa
    retain: none
  transcriber:
    takes: voice
    may: transcribe
    produces: text/plain
    requires: certified:hipaa
    retain: none

# What the hospital's policy must decide. Run it with `partseal policy test POLICY CASES`.
# `expect` is readable, sealed, transform or denied; `because` lists rules that must be among the reasons.
cases:
  - name: a note arrives without its social security number
    from: intake
    via: public-edge
    to: physician
    parts:
      - {text: "SSN 123-45-6789, due Monday", becomes: "SSN [REDACTED], due Monday", expect: readable}

  - name: nothing about a patient leaves the hospital, marked or not
    from: physician
    to: researcher
    purpose: research
    parts:
      - {text: "HIV positive, started on ART", expect: denied, because: reader.not-allowed}
      - {media: application/json, expect: denied, because: reader.not-allowed}
      - {category: conversation, expect: denied, because: reader.not-allowed}
      - {media: image/jpeg, expect: denied, because: reader.not-allowed}
      - {media: audio/wav, expect: denied, because: reader.not-allowed}

  - name: clinical notes and FHIR records are for clinicians
    from: intake
    to: physician
    purpose: treatment
    parts:
      - {category: clinical, expect: readable, obligations: audit-every-access}
      - {media: application/fhir+json, expect: readable, obligations: audit-every-access}

  - name: billing gets neither, however they are marked
    from: intake
    to: billing
    purpose: payment
    parts:
      - {category: clinical, expect: denied, because: reader.not-allowed}
      - {category: clinical-note, expect: denied, because: category.undeclared}
      - {text: '{"resourceType": "Condition"}', expect: denied, because: reader.not-allowed}

  - name: a scan reaches the radiologist through the certified gateway
    from: intake
    via: core-gateway
    to: radiologist
    purpose: treatment
    parts:
      - {media: application/dicom, expect: readable, obligations: [seal, no-store, audit-every-access]}
      - {media: application/dicom, size: 600 MiB, expect: denied, because: part.too-large}

  - name: the public edge carries no scan
    from: intake
    via: public-edge
    to: radiologist
    purpose: treatment
    parts:
      - {media: application/dicom, expect: denied, because: [node.caches, node.not-certified]}

  - name: scans are not for research
    from: intake
    to: radiologist
    purpose: research
    parts:
      - {media: application/dicom, expect: denied, because: purpose.not-allowed}

  - name: the coordinator holds a bill that it cannot read
    from: intake
    to: coordinator
    parts:
      - {category: financial, expect: sealed}

  - name: a conversation cannot be passed on
    from: physician
    to: billing
    forwarded: true
    parts:
      - {category: conversation, expect: denied, because: reader.not-allowed}

  - name: a clinician sees faces
    from: intake
    to: physician
    parts:
      - {media: image/jpeg, expect: readable, regions: face}

  - name: billing sees the photo without them
    from: intake
    to: billing
    parts:
      - {media: image/jpeg, expect: readable, regions: []}

  - name: the transcriber turns a voice note into text, and touches nothing else
    from: intake
    to: transcriber
    transform: {op: transcribe, produces: text/plain}
    parts:
      - {media: audio/wav, expect: transform, obligations: [permit, retain-none]}
      - {media: image/png, expect: denied, because: transform.not-permitted}

  - name: the lobby's video is public, and signed
    from: lobby-camera
    via: public-edge
    to: researcher
    parts:
      - {media: video/mp4, category: public-surveillance, expect: readable, obligations: sign}

  - name: after a clinical note, the physician's words are not for the coordinator's eyes, but a triage flag is
    from: physician
    to: coordinator
    purpose: treatment
    read: {category: clinical, from: intake}
    parts:
      - {text: "Needs a bed today", expect: sealed}
      - {data: {triage: urgent}, expect: readable}
      - {data: {triage: urgent, why: sepsis}, expect: sealed}

  - name: intake gets the report on its own scan
    from: radiologist
    to: intake
    purpose: treatment
    read: {media: application/dicom, from: intake}
    parts:
      - {text: "No fracture", expect: readable}

  - name: but not one that also drew on a record from somebody else
    from: radiologist
    to: intake
    purpose: treatment
    read: [{media: application/dicom, from: intake}, {media: application/fhir+json, from: physician}]
    parts:
      - {text: "No fracture", expect: denied, because: reader.not-allowed}

# A hospital that shares records with a university, but only by way of its de-identifier.
version: 1

principals:
  archive: {org: mercy, role: archive, clearance: high, certified: hipaa}
  deidentifier: {org: mercy, role: transformer, clearance: high, certified: hipaa}
  researcher: {org: university, role: researcher, clearance: moderate}

modalities:
  text:
    match: {media: [text/*, application/json]}
    confidentiality: low

  record:
    match:
      media: [application/dicom, text/*, application/json]
      from: org:mercy
      unless: {from: "id:deidentifier"}
    compliance: hipaa
    readers: org:mercy

  # Some identifiers are missed, so the output is still protected.
  deidentified:
    match:
      media: [application/dicom, text/*, application/json]
      from: id:deidentifier
    confidentiality: moderate
    readers: org:mercy OR role:researcher

transformers:
  deidentifier: {takes: [record, text, deidentified], may: deidentify, retain: none}

releases:
  research:
    from: record
    transformer: deidentifier
    becomes: {confidentiality: moderate, audit: every-access}

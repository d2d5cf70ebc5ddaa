version: 1
principals:
  agent: {org: mercy, role: clinician, clearance: high}
  http: {org: vendor, role: clinician, clearance: high}
  openai: {org: vendor, role: clinician, clearance: high}
  gemini: {org: vendor, role: clinician, clearance: high}
modalities:
  text:
    match: {media: [text/*, application/json]}
    filter: {action: redact, detectors: [us-ssn, credit-card, email]}
  voice:
    match: {media: audio/*}
    confidentiality: high
    readers: role:clinician

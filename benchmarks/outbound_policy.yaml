version: 1
principals:
  agent: {org: mercy, role: clinician, clearance: high, certified: hipaa}
  other: {org: mercy, role: clinician, clearance: high, certified: hipaa}
  model: {org: vendor, role: clinician, clearance: high, certified: hipaa}
  ehr: {org: mercy, role: clinician, clearance: high, certified: hipaa}
  public: {org: vendor, clearance: low}
modalities:
  text:
    match: {media: [text/*, application/json]}
    filter: {action: redact, detectors: us-ssn}
  chart:
    match: {from: "id:ehr", tool: "get_*"}
    compliance: hipaa
    readers: role:clinician

# A hospital whose agents use tools and models. Only `chart` is protected: all the rest follows from reading one.
version: 1

principals:
  ward-console: &clinician {org: mercy, role: clinician, clearance: high, certified: hipaa}
  physician: *clinician
  cardiologist: *clinician
  scheduler: {org: mercy, role: scheduler, clearance: low}
  core-gateway: {org: mercy, certified: hipaa}
  vendor-agent: {org: vendor, clearance: low}

  ehr: {org: mercy, role: records, clearance: high, certified: hipaa}
  hospital-model: {org: mercy, role: model, clearance: high, certified: hipaa}
  public-model: {org: vendor, role: model}
  web-search: {org: vendor}

modalities:
  text:
    match: {media: [text/*, application/json]}

  chart:
    match: {from: "id:ehr", tool: get_chart}
    compliance: hipaa
    readers: org:mercy AND (role:clinician OR role:model)

releases:
  triage:
    from: [chart]
    by: role:clinician
    schema:
      type: object
      properties: {urgent: {type: boolean}}
      required: [urgent]
      additionalProperties: false
    becomes: {confidentiality: low, readers: "org:mercy"}

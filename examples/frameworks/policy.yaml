# A chart may go to the hospital's model, but not to the public one or out by mail. Therapy notes may go to no model.
# Make the keys with `partseal init home --policy policy.yaml`.
version: 1
principals:
  doctor: {org: mercy, role: clinician}
  assistant: {org: mercy, role: clinician}
  ehr: {org: mercy}
  hospital-model: {org: mercy}
  public-model: {org: vendor}
modalities:
  text:
    match: {media: [text/*, application/json]}
    filter: {action: redact, detectors: us-ssn}
  chart:
    match: {from: "id:ehr", tool: get_chart}
    readers: org:mercy
  therapy:
    match: {from: "id:ehr", tool: get_therapy_notes}
    readers: role:clinician
passes-on:
  ehr:
    tools: {send_mail: to}
    destinations: {"*@mercy.example": {org: mercy}}

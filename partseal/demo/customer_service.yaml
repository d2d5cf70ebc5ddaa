# A shop's help desk, which has two vendors work on what its customers send.
version: 1

principals:
  customer-app: {org: shop, role: app, clearance: low}
  front-door: {org: shop, role: gateway}
  support: {org: shop, role: staff, clearance: moderate}
  fraud-team: {org: shop, role: [staff, identity-check], clearance: moderate}
  thumbnailer: {org: vendor, clearance: low}
  transcriber: {org: vendor, clearance: moderate}

# The app reads the desk's answers, which derive from all that it sent. If labels followed, its next photo would derive
# from a voice note, which the thumbnailer may not take. This shop trusts its own readers not to copy: `derived: none`.
modalities:
  text:
    match: {media: text/*}
    confidentiality: low
    filter: {detectors: credit-card, action: redact}

  # All staff see the picture. Only those who check identities see the face in it.
  photo:
    match: {media: [image/jpeg, image/png]}
    confidentiality: low
    readers: org:shop
    regions: {face: org:shop AND role:identity-check}
    derived: none

  voice:
    match: {media: audio/*}
    confidentiality: moderate
    cache: no-cache
    readers: org:shop AND role:staff
    derived: none

transformers:
  thumbnailer: {takes: photo, may: resize, retain: none}
  transcriber: {takes: voice, may: transcribe, produces: text/plain, retain: none}

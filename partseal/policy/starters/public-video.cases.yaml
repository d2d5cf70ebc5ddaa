# What the city's policy must decide. Run it with `partseal policy test POLICY CASES`.
# `expect` is readable, sealed, transform or denied; `because` lists rules that must be among the reasons.
cases:
  - name: the newsroom gets what is marked as public through the CDN, and nothing else
    from: bridge-camera
    via: cdn
    to: newsroom
    parts:
      - {media: video/mp4, category: public-surveillance, expect: readable, obligations: sign}
      - {media: image/jpeg, category: public-surveillance, expect: readable, regions: []}
      - {media: image/jpeg, expect: denied, because: reader.not-allowed}
      - {text: "The driver lives on Mill Lane", expect: denied, because: reader.not-allowed}
      - {text: "Call ops@example.org", category: public-surveillance, becomes: "Call [REDACTED]", expect: readable}
      - {media: video/mp4, expect: denied, because: part.undeclared}
      - {media: video/mp4, category: evidence, expect: denied, because: [node.caches, reader.not-allowed]}

  - name: only a camera publishes video
    from: newsroom
    to: control-room
    parts:
      - {media: video/mp4, category: public-surveillance, expect: denied, because: sender.not-allowed}

  - name: only the city publishes anything else
    from: investigator
    to: newsroom
    parts:
      - {media: image/png, category: public-surveillance, expect: denied, because: sender.not-allowed}

  - name: the control room sees number plates, and no faces
    from: bridge-camera
    to: control-room
    parts:
      - {media: image/jpeg, expect: readable, regions: number-plate}

  - name: an investigator reads evidence
    from: control-room
    via: city-gateway
    to: investigator
    purpose: investigation
    parts:
      - {media: image/png, category: evidence, expect: readable, regions: [face, number-plate]}

  - name: the thumbnailer resizes public stills, and no others
    from: control-room
    to: thumbnailer
    purpose: investigation
    transform: {op: resize}
    parts:
      - {media: image/png, category: public-surveillance, expect: transform}
      - {media: image/png, expect: denied, because: transform.not-permitted}
      - {media: image/png, category: evidence, expect: denied, because: transform.not-permitted}

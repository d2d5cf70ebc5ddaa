# What the bank's policy must decide. Run it with `partseal policy test POLICY CASES`.
# `expect` is readable, sealed, transform or denied; `because` lists rules that must be among the reasons.
cases:
  - name: a card number reaches payments through the card gateway
    from: support
    via: card-gateway
    to: payments
    purpose: payment
    parts:
      - {text: "Charge 4111 1111 1111 1111", expect: readable, obligations: [seal, audit-every-access]}

  - name: the same text never crosses the CDN, though other text does
    from: support
    via: cdn
    to: payments
    purpose: payment
    parts:
      - {text: "Charge 4111 1111 1111 1111", expect: denied, because: [node.caches, node.not-allowed]}
      - {text: "Charge the usual card", expect: readable}

  - name: the dispatcher holds card data sealed
    from: support
    to: dispatcher
    purpose: payment
    parts:
      - {detected: credit-card, expect: sealed}

  - name: a credential is blocked
    from: support
    to: payments
    parts:
      - {text: "Use AKIAIOSFODNN7EXAMPLE", expect: denied, because: content.blocked}

  - name: the agency gets nothing from support, marked or not
    from: support
    to: marketing
    parts:
      - {text: "Ana is three months behind on her loan", expect: denied, because: reader.not-allowed}
      - {category: analytics, expect: denied, because: sender.not-allowed}

  - name: it gets reports, without account numbers and addresses
    from: reporting
    to: marketing
    parts:
      - category: analytics
        text: "ACC-20417733 (ana@example.com) renewed"
        becomes: "[REDACTED] ([REDACTED]) renewed"
        expect: readable
      - {media: application/pdf, expect: denied, because: reader.not-allowed}

  - name: the auditor reads statements, and hears no calls
    from: support
    to: auditor
    parts:
      - {media: application/pdf, expect: readable}
      - {media: audio/wav, expect: denied, because: reader.not-allowed}

  - name: the transcriber may not hand back audio
    from: support
    to: transcriber
    transform: {op: transcribe, produces: audio/wav}
    parts:
      - {media: audio/wav, expect: denied, because: transform.not-permitted}

  - name: the fraud desk goes first
    from: fraud-desk
    to: payments
    parts:
      - {text: "Freeze it", urgency: high, expect: readable, obligations: urgent}

  - name: after a customer's text, reporting can give the agency a count and nothing else
    from: reporting
    to: marketing
    read: {text: "Please close my account", from: support}
    parts:
      - {category: analytics, text: "One customer is leaving", expect: denied, because: reader.not-allowed}
      - {category: analytics, data: {week: 12, count: 1}, expect: readable}

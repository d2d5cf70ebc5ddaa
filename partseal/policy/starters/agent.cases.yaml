# What the agent's policy must decide. Run it with `partseal policy test POLICY CASES`.
# `expect` is readable, sealed, transform or denied; `because` lists rules that must be among the reasons.
cases:
  - name: secrets are taken out
    from: agent
    to: openai
    parts:
      - {text: "Use AKIAIOSFODNN7EXAMPLE", becomes: "Use [REDACTED]", expect: readable}
      - {text: "DB_PASSWORD=hunter2hunter2", becomes: "DB_[REDACTED]", expect: readable}
      - {text: "postgres://app:hunter2@db/main", becomes: "postgres[REDACTED]db/main", expect: readable}
      - {text: "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhZGEifQ.c2lnbmVk", becomes: "[REDACTED]", expect: readable}

  - name: code and ordinary numbers pass
    from: agent
    to: openai
    parts:
      - {text: &code "api_key = read_key(path); page_token=a1b2c3d4e5; password: str", becomes: *code, expect: readable}
      - {text: &prose "Order 20417733 of 2026-03-04, at http://shop:8080/a", becomes: *prose, expect: readable}

  - name: identifiers leave as stand-ins
    from: agent
    to: anthropic
    parts:
      - {text: "ada@example.org has 536-90-4399", becomes: "EMAIL_1 has SSN_2", expect: readable}

  - name: pictures and stored ids go, and what cannot be searched does not
    from: agent
    to: gemini
    parts:
      - {media: image/png, expect: readable}
      - {media: application/vnd.partseal.unknown-reference, expect: readable}
      - {media: audio/wav, expect: denied, because: part.undeclared}
      - {media: application/octet-stream, expect: denied, because: part.undeclared}

  - name: answers arrive unchanged
    from: openai
    to: agent
    parts:
      - {text: &answer "Write to help@example.org", becomes: *answer, expect: readable}
      - {media: audio/wav, expect: readable}

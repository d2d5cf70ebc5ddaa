# A starter policy for a bank. Rename the principals, then run `partseal policy check` and `partseal policy matrix`.
# A part is denied if its type matches no declaration below, or if it states a category that none of those names.
version: 1

# Who exists. Invent any attribute; clearance, certified, caches, relays, remembers and speaks-for have a fixed meaning.
principals:
  support: {org: bank, role: support, clearance: moderate}
  payments: {org: bank, role: payments, clearance: high, certified: pci}
  fraud-desk: {org: bank, role: fraud, clearance: high, certified: pci}
  reporting: {org: bank, role: reporting, clearance: low}
  auditor: {org: audit-firm, role: auditor, clearance: moderate}
  marketing: {org: agency, role: marketing, clearance: low, caches: true}

  # It is handed card data sealed, to pass on.
  dispatcher: {org: bank, role: dispatcher, clearance: low, certified: pci, relays: true}

  # Nodes that carry parts.
  card-gateway: {org: bank, certified: pci, speaks-for: "org:bank"}
  cdn: {org: vendor, caches: true}

  # Callers read out card numbers, so the vendor that hears them must be certified.
  transcriber: {org: vendor, clearance: moderate, certified: pci}

# What each kind of part needs. Where several declarations match one part, the strictest wins.
modalities:
  # A credential in any text stops the part.
  text:
    match:
      media: &text [text/*, application/json]
    confidentiality: low
    filter:
      action: block
      detectors: api-key

  # Any text may be about a customer. So it stays with the bank and its auditor, unless it is marked for analytics.
  customer-text:
    match:
      media: *text
      unless:
        category: analytics
    readers: org:bank OR (org:audit-firm AND role:auditor)

  # No sender has to say so: a card number in the text is enough to raise the label.
  card-data:
    match:
      media: *text
      detects: credit-card
    confidentiality: high
    nodes: certified:pci
    readers: org:bank AND (role:payments OR role:fraud)
    purposes: [payment, fraud-review]
    audit: every-access

  # The agency reads this, so only the reporting agent may send it. The filter is a second guard: it finds no names.
  analytics:
    match:
      media: *text
      category: analytics
    senders: org:bank AND role:reporting
    filter:
      action: redact
      detectors: [email, iban, phone, us-ssn]
      patterns: 'ACC-[0-9]{8}'

  statement:
    match:
      media: application/pdf
    confidentiality: moderate
    cache: no-store
    senders: org:bank
    readers: (org:bank AND role:support) OR (org:audit-firm AND role:auditor)
    max-size: 20 MiB
    # The fraud desk may break the glass, for a stated reason and on the record.
    emergency: org:bank AND role:fraud

  call-recording:
    match:
      media: audio/*
    confidentiality: moderate
    cache: no-store
    readers: org:bank

# Labels follow the data: all that an agent makes after reading a customer's text is as protected as that text, also
# if it is marked for analytics. A release is the narrow way out. This one lets a count through.
releases:
  weekly-count:
    from: customer-text
    by: org:bank AND role:reporting
    schema:
      type: object
      properties:
        week: {type: integer, minimum: 1, maximum: 53}
        count: {type: integer, minimum: 0, maximum: 1000000}
      required: [week, count]
      additionalProperties: false

# A transformer is never a reader. It gets one part's key for one job.
transformers:
  transcriber:
    takes: call-recording
    may: transcribe
    produces: text/plain
    requires: certified:pci
    retain: none
    max-output: 1 MiB

# Under load, these senders' `urgency: high` goes first.
urgent-senders: org:bank AND role:fraud

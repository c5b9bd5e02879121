version: 1
only_when_named: true
smoke:
  - {model: small}

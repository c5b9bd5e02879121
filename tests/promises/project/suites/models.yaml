version: 1
models:
  small: {source: ../model}

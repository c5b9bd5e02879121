models:
  tiny: {source: ../model}

models:
  tiny: {miniature: llama}

tasks: [{kind: exact_match, samples: 4}]
smoke: [{model: tiny, quant: int8_wo, lora: 1, max_seq_len: 128}]

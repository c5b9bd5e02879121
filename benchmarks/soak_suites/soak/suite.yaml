timeout: 60
smoke: [{model: tiny, tp: 2}, {model: tiny, tp: 2, beams: 2}, {model: tiny, tp: 2, beams: 3}]

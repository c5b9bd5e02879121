// The words that a report cannot do without, each with the pattern that finds it in a text, and its meaning.
const TERMS = [
  ["Engine", /\bengine\b/, "The thing under test: a model as one backend, such as TensorRT-LLM or a server, builds and runs it."],
  ["Reference", /\breference\b/, "The right answer: the same model, run in the plainest way and at full precision."],
  ["Control", /\bcontrol\b/, "The plain model at the engine's precision. Its error shows how much rounding is normal, and so sets the engine's limit."],
  ["Nats", /\bnats?\b/, "The unit of error. An error of 0.01 nats changes a token's probability by about 1%, and one of 0.7 doubles or halves it."],
  ["Log-probability", /log-probabilit/, "How likely a model finds a token, as a natural logarithm: 0 is certain, and \u22122.3 is one in ten."],
  ["Prefill", /\bprefill\b/, "The phase in which an engine reads the prompt."],
  ["Decode", /\bdecode\b/, "The phase in which an engine writes its answer, one token at a time."],
  ["Case", /\bcases?\b/, "One model with one configuration, which is its precision and any setting that is not the default."],
  ["Check", /\bchecks?\b/, "One test on one case. Its name is the test's, with the case in brackets."],
  ["Probe", /\bprobes?\b/, "A set of requests that is made to bring out one kind of defect."],
  ["Gate", /\bgates?\b/, "One rule that an engine's answers must meet. A check passes only if all of its gates do."],
  ["Fidelity", /\bfidelity\b/, "The gate that fails an engine that is much further from the reference than the control is."],
  ["Slice", /\bslices?\b/, "A group of tokens that is judged on its own, such as one sequence or one range of positions."],
  ["Trigger", /\btrigger\b/, "What the wrong tokens have in common and the right ones lack. It hints at where the defect is."],
  ["Block", /\b(mlp|suspects?|by layer)\b/, "One part of a layer, such as its attention or its MLP. Layers are counted from 0."],
  ["Direction", /\bdirection\b/, "The gate that fails an engine whose error points at one block or one kind of fault, such as a wrong attention scale, even if that error is smaller than rounding."],
  ["Suspect", /\bsuspects?\b/, "A fault that reproduces much of the engine's error when it is applied to the reference, or a tensor that is wrong in the checkpoint. It says where to look first, and is no proof."],
  ["Passed in part", /passed in part|not reached/, "All that was judged was right, but something was not reached or was skipped. The pass says nothing about that."],
  ["Errored", /\b(errored|inconclusive)\b/, "No verdict was reached, so the engine may be right or wrong. A run with an error and no failure is inconclusive."],
  ["Emulated", /\bemulated\b/, "Computed by a substitute, such as FP8 arithmetic on a CPU. The real kernel or runtime was not tested."],
  ["Waiver", /\bwaive[dr]/, "A line in waives.txt that excuses a known failure, which then counts as skipped. XFAIL and UNSTABLE still run the check, and SKIP does not."],
  ["Baseline", /\bbaseline\b/, "What the engine's speed is compared with: earlier runs that were accepted, or a second engine in the same run."],
  ["Tier", /\btier\b/, "How much a run does. The smallest is smoke, then comes pr, and nightly is the largest."],
  ["Rank", /\branks?\b/, "One process of an engine, usually with a GPU of its own."],
];

const termList = (terms) => el("dl.terms", terms.map(([term, , meaning]) => el("div", el("dt", term), el("dd.quiet", meaning))));

/** The meanings of the terms that `text` uses, folded away. */
function termsIn(text) {
  const lower = text.toLowerCase(), used = TERMS.filter(([, pattern]) => pattern.test(lower));
  return used.length > 0 && unfolding(".aside", "What the words here mean", false, () => termList(used));
}

"""Whether a copy of a model reads, writes and ends text as the reference does, judged by what each of them does."""

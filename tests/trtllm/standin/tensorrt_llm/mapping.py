from tensorrt_llm.strict import record


class Mapping(record("tensorrt_llm.mapping.Mapping", world_size=1, rank=0, tp_size=1, pp_size=1, moe_ep_size=1)):
    def __init__(self, **given):
        super().__init__(**given)
        experts_fill = (self.moe_tp_size or self.tp_size // self.moe_ep_size) * self.moe_ep_size == self.tp_size
        if self.world_size != self.tp_size * self.pp_size or not experts_fill:
            raise ValueError("the sizes do not multiply to the world's")

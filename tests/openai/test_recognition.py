"""Servers that do not give their own name in their list of models."""

import pytest

from enginegate.errors import InputError

from .mocks import Generic


class OwnedByItsModel(Generic):
    owner = "served"


class Tgi(OwnedByItsModel):
    def info(self, _):
        return {"model_id": "served", "router": "text-generation-router", "version": "3.3.7"}


def test_tgi_is_refused_by_name_before_any_completion(llama, serve, load):
    mock = serve(Tgi, llama)
    with pytest.raises(InputError, match=r"Text Generation Inference \(TGI\), which takes no token ids"):
        load(url=mock.url)
    assert not any(mock.bodies)


@pytest.mark.parametrize(("kind", "name"), [(OwnedByItsModel, "served"), (Generic, "served:latest")])
def test_a_server_that_only_resembles_tgi_or_ollama_is_generic(kind, name, llama, serve, load):
    engine = load(url=serve(kind, llama, names=(name,)).url)
    assert engine.report().device == f"an unknown server serving {name}"
    engine.close()

"""Loading as if there were a GPU. The weights stay on the CPU."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM


@contextmanager
def pretend_gpu():
    load = AutoModelForCausalLM.from_pretrained
    with (
        patch("probekit.model.loading.pick_device", return_value=torch.device("cuda")),
        patch.object(
            AutoModelForCausalLM, "from_pretrained", lambda *a, **k: load(*a, **k | {"device_map": "cpu"})
        ),
    ):
        yield

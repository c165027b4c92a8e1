import json

import numpy as np
import pytest
import torch

from probekit.errors import ProbekitError
from probekit.model.engine import run_jobs
from probekit.model.jobs import Edit, Job
from probekit.model.loading import load_model, wrap_model
from tests.model.test_engine import assert_matches_transformers, branching_jobs
from tests.tiny import save_tiny, tiny_network, tiny_tokenizer

OFFLOADED = {
    "model.embed_tokens": "cpu",
    "model.layers.0": "cpu",
    "model.layers.1": "disk",
    "model.layers.2": "disk",
    "model.norm": "cpu",
    "model.rotary_emb": "cpu",
    "lm_head": "disk",
}


def test_the_cpu_defaults_to_float32_whatever_the_checkpoint(tmp_path):
    tiny_network().to(torch.bfloat16).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert load_model(tmp_path, device="cpu").dtype == "float32"
    assert load_model(tmp_path, device="cpu", dtype="bfloat16").dtype == "bfloat16"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_offloaded_blocks_give_the_same_states_and_take_edits(tmp_path, dtype, tolerance):
    model, jobs = load_model(save_tiny(tmp_path), device_map=OFFLOADED, dtype=dtype), branching_jobs()
    model.token_budget = 20
    assert model.network.lm_head.weight.device.type == "meta"
    assert_matches_transformers(tiny_network(), jobs, run_jobs(model, jobs), tolerance)
    edited = [Job([5, 6, 7], targets=[(2, 8)], edits=[Edit("add", 2, (1, 3), np.ones(32))])]
    resident = load_model(tmp_path, device="cpu", dtype=dtype)
    np.testing.assert_allclose(
        run_jobs(model, edited)[0].logprobs, run_jobs(resident, edited)[0].logprobs, atol=1e-4
    )
    assert model.identity() == resident.identity()


def test_an_adapter_is_applied_and_is_part_of_the_identity(tmp_path):
    peft = pytest.importorskip("peft")
    base = save_tiny(tmp_path / "base")
    tuned = peft.get_peft_model(
        tiny_network(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    tuned.save_pretrained(tmp_path / "adapter")
    model, jobs = load_model(base, adapter=tmp_path / "adapter", device="cpu"), branching_jobs()
    assert_matches_transformers(tuned.get_base_model(), jobs, run_jobs(model, jobs))
    assert model.identity() != load_model(base, device="cpu").identity()
    wrapped = wrap_model(tuned, tiny_tokenizer())
    with tuned.disable_adapter():
        switched_off = wrapped.identity()
    assert wrapped.identity() != switched_off


@pytest.mark.parametrize(
    ("depth", "safe", "cause"),
    [(2, True, "missing adapter keys"), (4, True, "unexpected adapter keys"), (3, False, "safetensors")],
)
def test_an_adapter_of_another_model_or_in_a_pickle_is_refused(tmp_path, depth, safe, cause):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"])
    tuned = peft.get_peft_model(tiny_network(num_hidden_layers=depth), config)
    tuned.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
    (tmp_path / "adapter/other.safetensors").touch()
    with pytest.raises(ProbekitError, match=cause):
        load_model(save_tiny(tmp_path / "base"), adapter=tmp_path / "adapter")


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    config = save_tiny(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 4}))
    with pytest.raises(ProbekitError, match=r"lacks 9 weights"):
        load_model(tmp_path)


def test_code_in_a_models_folder_does_not_run_unless_asked(tmp_path):
    config = save_tiny(tmp_path) / "config.json"
    homemade = {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | homemade))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ProbekitError, match="trust_remote_code"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda:99"}, "no device"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"dtype": "float8"}, "Unknown dtype"),
        ({"revision": "step1"}, "no revision"),
        ({"adapter": "."}, "holds no adapter_config.json"),
    ],
)
def test_bad_options_name_their_cause(tmp_path, options, cause):
    with pytest.raises(ProbekitError, match=cause):
        load_model(save_tiny(tmp_path), **options)


def test_weights_in_a_pickle_are_not_loaded(tmp_path):
    (save_tiny(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ProbekitError, match="safetensors"):
        load_model(tmp_path)


@pytest.mark.hub
def test_a_hub_model_is_identified_by_its_commit():
    commit = load_model("EleutherAI/pythia-70m", revision="main").identity()["model"]["commit"]
    assert len(commit) == 40
    assert load_model("EleutherAI/pythia-70m", revision=commit).identity()["model"] == {"commit": commit}


@pytest.mark.gpu
def test_a_gpu_is_picked_up_with_the_checkpoints_bfloat16(tmp_path, gpu):
    tiny_network().to(torch.bfloat16).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model, jobs = load_model(tmp_path), branching_jobs()
    assert (model.network.device.type, model.dtype) == (gpu.type, "bfloat16")
    assert_matches_transformers(tiny_network(), jobs, run_jobs(model, jobs), tolerance=0.15)

"""More adapters than slots."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from adapter_kinds import BASE
from tiny_models import random_tokens, save_adapter

import linfuse

KINDS = 7


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    return [
        save_adapter(llama.folder, root / str(kind), r=4, lora_alpha=4 * (kind + 1))
        for kind in range(KINDS)
    ]


class Served:
    """A model whose adapter i is of kind i % KINDS, and what each kind should give."""

    def __init__(self, llama, folders, count, slots, device="cpu"):
        self.tokens = random_tokens(1, device=device)
        each = {str(kind): folder for kind, folder in enumerate(folders)}
        roomy = llama.load(adapters=each, device=device)
        self.expected = torch.cat([roomy(self.tokens, adapter_names=[n]).logits for n in each])
        self.model = llama.load(adapters=None, slots=slots, device=device)
        for index in range(count):
            self.model.load_adapter(str(index), folders[index % KINDS])

    def check(self, *indices):
        tokens, names = self.tokens.expand(len(indices), -1), list(map(str, indices))
        expected = self.expected[[index % KINDS for index in indices]]
        torch.testing.assert_close(
            self.model(tokens, adapter_names=names).logits, expected, rtol=1e-4, atol=1e-4
        )

    def pool_bytes(self):
        layers = (m for m in self.model.modules() if isinstance(m, linfuse.nn.Linear))
        return sum(layer.adapters.nbytes for layer in layers)


def test_a_thousand_adapters_cycle_through_sixteen_slots_in_flat_memory(llama, folders, device):
    served = Served(llama, folders, 1000, 16, device)
    assert (served.expected[0] - served.expected[1]).abs().max() > 0.01
    full = served.pool_bytes()
    for first in range(0, 1000, 10):
        served.check(*range(first, first + 10), 3)
        assert served.pool_bytes() == full


def test_the_least_recently_used_adapter_makes_room(llama, folders, monkeypatch):
    served, loads = Served(llama, folders, 4, 3), []
    pool = served.model.lm_head.adapters
    load = pool._load_prepared
    monkeypatch.setattr(pool, "_load_prepared", lambda *a: (loads.append(a[0]), load(*a)))
    for index in 0, 3, 2, 0, 3, 1:
        served.check(index)
    assert loads == [1, 2]  # 3 takes the slot of 1, and then 1 that of 2


def test_a_batch_of_more_adapters_than_slots_is_refused(llama, folders):
    served = Served(llama, folders, 4, 2)
    with pytest.raises(ValueError, match="uses 3 adapters, but the model has 2 slots"):
        served.check(0, 1, 2)
    served.check(2, 3, 2)


def test_a_running_batch_keeps_its_slots(llama, folders):
    served = Served(llama, folders, 4, 2)
    started, outer = threading.Event(), threading.current_thread()

    def meanwhile(*_):
        if threading.current_thread() is outer and not started.is_set():
            started.set()
            with pytest.raises(ValueError, match="uses 1 adapters, and running batches hold 2"):
                served.check(2)
            waiting.append(pool.submit(served.check, 2, 3))
            assert not wait(waiting, timeout=0.2).done

    waiting = []
    served.model.model.layers[0].register_forward_hook(meanwhile)
    with ThreadPoolExecutor(1) as pool:
        served.check(0, 1)
    assert [future.result() for future in waiting] == [None]


def test_a_batch_that_waits_for_slots_is_not_overtaken(llama, folders):
    served, order = Served(llama, folders, 4, 2), []
    served.model.unload_adapter("1")  # which leaves a slot free for the load below
    served.model.lm_head.register_forward_hook(lambda _, x, y: order.append(len(y)))
    registry = served.model._adapter_registry
    with ThreadPoolExecutor(3) as pool:
        with registry.select(["0"], 1):
            first = pool.submit(served.check, 2, 3)
            assert not wait([first], timeout=0.3).done
            second = pool.submit(served.check, 0)
            assert not wait([second], timeout=0.3).done
            # None of these waits its turn: a nested call, the base alone, and a load.
            served.check(0, 0, 0)
            pool.submit(served.model, served.tokens.expand(4, -1), adapter_names=[BASE] * 4).result(
                60
            )
            pool.submit(served.model.load_adapter, "1", folders[1]).result(60)
        assert [first.result(60), second.result(60)] == [None, None]
    assert order == [3, 4, 2, 1]


def test_threads_may_compete_for_slots(llama, folders, device):
    served = Served(llama, folders, 12, 3, device)

    def work(offset):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for step in range(12):
                served.check((step + offset) % 12, (5 * step + offset) % 12)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_a_failed_copy_leaves_the_model_usable(llama, folders, monkeypatch):
    served = Served(llama, folders, 3, 2)

    def out_of_memory(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(served.model.lm_head.adapters, "_load_prepared", out_of_memory)
        with pytest.raises(MemoryError):
            served.check(2)
        served.model.unload_adapter("1")
        with pytest.raises(MemoryError):
            served.model.load_adapter("1", folders[1])
    served.model.load_adapter("1", folders[1])
    served.check(0, 2)
    served.check(1)

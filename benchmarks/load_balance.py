"""The largest rank's load over the mean, before and after `rebalance`.

    python benchmarks/load_balance.py simulated
    python benchmarks/load_balance.py granite      # downloads the model; needs torch and transformers

Each placement is computed from one set of tokens and also scored on a second set that it has not seen.
"""

import argparse
import time
from pydoc_data.topics import topics

import numpy as np

import moe_hal as mh
from moe_hal.parallel import Placement, rebalance

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def simulated_loads(skew, layers=16, tokens=8192, experts=256):
    """[2, layers, E] from DeepSeek-V3's router on unit normal logits, with a normal offset per expert."""
    config = mh.RouterConfig(top_k=8, scoring="sigmoid", n_group=8, topk_group=4)
    rng = np.random.default_rng(0)
    loads = np.zeros((2, layers, experts), np.int64)
    for layer in range(layers):
        popularity = skew * rng.standard_normal(experts, np.float32)
        for part in loads:
            ids = mh.route(rng.standard_normal((tokens, experts), np.float32) + popularity, config).ids
            part[layer] = np.bincount(ids.ravel(), minlength=experts)
    return loads


def granite_loads(passages=16, length=256):
    """[2, layers, E] from granite's own routers. The text is Python's reference manual, split by topic."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    model = AutoModel.from_pretrained(GRANITE, dtype=torch.float32)
    encoded = [tokenizer(topics[name]).input_ids for name in sorted(topics)]
    texts = [tokens[:length] for tokens in encoded if len(tokens) >= length][:passages]
    experts, top_k = model.config.num_local_experts, model.config.num_experts_per_tok
    counts = []

    def count(router, inputs, outputs):
        ids = (inputs[0] @ router.weight.T).topk(top_k).indices
        counts.append(np.bincount(ids.numpy().ravel(), minlength=experts))

    for layer in model.layers:
        layer.block_sparse_moe.router.register_forward_hook(count)
    with torch.no_grad():
        for tokens in texts:
            model(torch.tensor([tokens]))
    return np.reshape(counts, (-1, 2, len(model.layers), experts)).sum(0)


def report(name, loads, ranks, spare):
    seen, unseen = loads
    experts = seen.shape[1]
    start = time.perf_counter()
    placements = [rebalance(layer, experts + spare, ranks) for layer in seen]
    milliseconds = 1e3 * (time.perf_counter() - start) / len(seen)

    def score(placements, loads):
        ratios = [placement.imbalance(layer) for placement, layer in zip(placements, loads, strict=True)]
        return f"{np.mean(ratios):.3f} ({max(ratios):.3f})"

    before = score([Placement(range(experts), ranks)] * len(seen), unseen)
    cells = name, f"{experts} + {spare}", ranks, before, score(placements, seen), score(placements, unseen)
    print("|", " | ".join(map(str, cells)), f"| {milliseconds:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("routing", choices=["simulated", "granite"])
    routing = parser.parse_args().routing
    print("Mean over layers (worst layer)")
    print("| Routing | Slots | Ranks | Before | After, same tokens | After, new tokens | ms a layer |")
    print("|---|---|---|---|---|---|---|")
    if routing == "granite":
        loads = granite_loads()
        for ranks, spare in (4, 0), (4, 4), (8, 0), (8, 8):
            report("granite", loads, ranks, spare)
    else:
        for skew in 0.25, 0.5:
            loads = simulated_loads(skew)
            for spare in 0, 32:
                report(f"simulated, skew {skew}", loads, 32, spare)


if __name__ == "__main__":
    main()

"""The functions of `vllm._cpu_ops` that greedy decoding needs, in PyTorch. vLLM's wheel has no C++ for the CPU.

A `request` is a row of the runner's lasting state, and a `place` is its position in the current batch.
"""

import torch


def _batch(requests, starts):
    """The place, the request and the slice of tokens of each member of the batch."""
    bounds = starts.tolist()
    return [(place, request, slice(*bounds[place : place + 2])) for place, request in enumerate(requests.tolist())]


def _following(tokens, first):
    return torch.arange(tokens.stop - tokens.start) + first


def gather_block_table_cpu(table, output, requests, num_blocks, num_reqs_padded):
    output[: len(requests)] = table[requests.long()]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, unused):
    slots[:] = unused
    for _, request, tokens in _batch(requests, starts) if enabled else []:
        slots[tokens] = table[request, positions[tokens] // block_size] * block_size + positions[tokens] % block_size


def prepare_prefill_inputs_cpu(input_ids, next_ids, requests, starts, all_ids, prompt_lengths, computed):
    for _, request, tokens in _batch(requests, starts):
        if computed[request] < prompt_lengths[request]:
            positions = _following(tokens, computed[request])
            input_ids[tokens] = all_ids[request, positions]
            if positions[-1] + 1 < prompt_lengths[request]:
                next_ids[..., request] = all_ids[request, positions[-1] + 1]


def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, all_ids):
    targets = torch.zeros(count, dtype=torch.int64)
    for _, request, tokens in _batch(requests, starts):
        targets[tokens] = all_ids[request, _following(tokens, computed[request] + 1)]
    return targets


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths[:] = 0
    for place, request, tokens in _batch(requests, starts):
        positions[tokens] = _following(tokens, computed[request])
        lengths[place] = positions[tokens.stop - 1] + 1


def combine_sampled_and_draft_tokens_cpu(input_ids, requests, sampled, starts, lengths, prompt_lengths, *drafts):
    for place, request, tokens in _batch(requests, starts):
        if lengths[place] > prompt_lengths[request]:
            input_ids[tokens.stop - 1] = sampled[request].item()
    return starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(requests, computed, last, bins, sampled, num_sampled, num_rejected, starts, all_ids, lengths):
    for place, request, tokens in _batch(requests, starts):
        computed[request] += tokens.stop - tokens.start
        if num_sampled[place]:
            all_ids[request, lengths[request]] = last[request] = sampled[place, 0].item()
            lengths[request] += 1


def gumbel_sample_cpu(logits, requests, temperatures, *rest):
    assert (temperatures[requests] == 0).all(), "this platform decodes greedily"
    return logits.argmax(dim=-1)


def cpu_attn_get_scheduler_metadata(**settings):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *rest, **settings):
    live = slots >= 0
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache[slots[live] // cache.shape[2], :, slots[live] % cache.shape[2]] = rows[: len(slots)][live]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, s_aux, **rest
):
    heads, block_size = query.shape[1], key_cache.shape[2]
    for place, _, tokens in _batch(torch.arange(len(query_start_loc) - 1), query_start_loc):
        past = torch.arange(seq_lens[place])
        where = block_table[place, past // block_size].long(), slice(None), past % block_size
        keys, values = (c[where].float().repeat_interleave(heads // c.shape[1], 1) for c in (key_cache, value_cache))
        distance = past[tokens.start - tokens.stop :, None] - past
        hidden = (distance < 0) | (distance >= (sliding_window if sliding_window > 0 else len(past)))
        logits = (torch.einsum("qhd,khd->hqk", query[tokens].float(), keys) * scale).masked_fill(hidden, -torch.inf)
        total = logits.logsumexp(dim=-1, keepdim=True)
        if s_aux is not None:  # gpt-oss's sinks take a share of the softmax
            total = total.logaddexp(s_aux.float()[:, None, None])
        output[tokens] = torch.einsum("hqk,khd->qhd", (logits - total).exp(), values)

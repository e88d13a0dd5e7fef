"""Generate text with a transformers model on moe_hal, then replay its routes. Needs a download of 2.5 GB."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_hal.integrations.transformers import accelerate, record_routes, replay_routes

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
accelerate(model.to("cuda" if torch.cuda.is_available() else "cpu"))  # quantization="int4" would save memory

tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("A mixture of experts is", return_tensors="pt").to(model.device)
with record_routes(model) as routes:
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
print(tokenizer.decode(tokens[0]))
print("routes, as [batch, positions, layers, top-k]:", list(routes.ids.shape))

# An RL trainer scores a rollout in one call, on the experts that the rollout used.
with replay_routes(model, routes.ids), torch.no_grad():
    log_probabilities = model(tokens[:, :-1]).logits.float().log_softmax(-1)
print("log-probability of the last token:", log_probabilities[0, -1, tokens[0, -1]].item())

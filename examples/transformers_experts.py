"""Generate text with a transformers model whose experts run on moe_hal. Needs a download of 2.5 GB."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_hal.integrations.transformers import register

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"

register()
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16, experts_implementation="moe_hal")
model.to("cuda" if torch.cuda.is_available() else "cpu")

tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("A mixture of experts is", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))

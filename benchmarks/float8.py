"""`llama_train` with torchao's float8 linears, in the group `float8`. It needs torchao, and a GPU of sm_89 or later.

Use it with `--import float8`. The output head stays in bfloat16, as is usual.
"""

from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from workloads import workload
from zoo import language_loss, llama, tokens, train


def _llama_train(device, recipe):
    if device != "cuda":
        return None
    model = llama(device, 8)
    convert_to_float8_training(model.model, config=Float8LinearConfig.from_recipe_name(recipe))
    return train(device, model, language_loss, tokens(device, None, (4, 2048)))


@workload("float8")
def llama_train_float8(device):
    return _llama_train(device, "tensorwise")


@workload("float8")
def llama_train_float8_rowwise(device):
    return _llama_train(device, "rowwise")

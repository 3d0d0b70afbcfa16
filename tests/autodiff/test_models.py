"""Layers of torch.nn and unmodified transformers models, trained in both ways."""

import pytest
import torch
from torch import nn

from scenarios import scenario

hf = pytest.importorskip("transformers")


def convolutions():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.GroupNorm(2, 8), nn.Dropout2d())


def gpt2(checkpointed=False):
    config = hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    model = hf.GPT2LMHeadModel(config)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    return hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, fan_in_fan_out=True))


def on_noise(*shape):
    return lambda model: model(torch.randn(shape))[0].sin().mean()


def on_tokens(model):
    tokens = torch.randint(50, (2, 8))
    return model(input_ids=tokens, labels=tokens).loss


MODELS = {
    "lstm": (lambda: nn.LSTM(4, 5, 2), on_noise(3, 2, 4)),
    "convolutions": (convolutions, on_noise(2, 3, 8, 8)),
    "spectral norm": (
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        on_noise(2, 4),
    ),
    "gpt2": (gpt2, on_tokens),
    "gpt2 with checkpoints": (lambda: gpt2(checkpointed=True), on_tokens),
    "bert": (bert, on_tokens),
    "lora": (lora, on_tokens),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("whole_step", [False, True], ids=["model", "step"])
@pytest.mark.parametrize("name", MODELS)
def test_training(name, whole_step):
    make, loss_of = MODELS[name]

    def run(jit):
        model = make().train()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        forward = model if whole_step else jit(model)

        def step():
            loss = loss_of(forward)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        step = jit(step) if whole_step else step
        yield [step() for _ in range(3)], list(model.state_dict().values())

    scenario(misses=1, rtol=1e-4, atol=1e-4)(run)()


def test_the_trainer_of_transformers(tmp_path):
    pytest.importorskip("accelerate")

    def run(jit):
        model, rows = jit(gpt2()), torch.randint(50, (8, 8))
        arguments = hf.TrainingArguments(
            str(tmp_path),
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=3,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        yield hf.Trainer(model, arguments, train_dataset=data).train().training_loss

    scenario(misses=1, rtol=1e-4, atol=1e-4)(run)()

"""The toolkits' own training loops, in scripts that know nothing of memguard, under ``memguard run``."""

import pytest

from memguard import load_dump
from tests.protect.scripts import compare, final_stats, write

for package in ("espnet2", "speechbrain", "trl"):
    pytest.importorskip(package, reason="needs the toolkits: run tests/toolkits/run.sh")

# Two epochs of seven batches, of which the sixth is five times as long as the others.
SPEECHBRAIN = """
    import speechbrain as sb, torch
    from speechbrain.dataio.dataset import DynamicItemDataset
    from speechbrain.lobes.models.transformer.Conformer import ConformerEncoder
    from speechbrain.nnet.attention import RelPosEncXL
    from speechbrain.nnet.losses import ctc_loss

    class Asr(sb.Brain):
        def compute_forward(self, batch, stage):
            hidden = self.modules.front(batch.to(self.device).sig.data)
            hidden = self.modules.encoder(hidden, pos_embs=self.modules.positions(hidden))[0]
            return self.modules.head(hidden).log_softmax(-1)

        def compute_objectives(self, scores, batch, stage):
            return ctc_loss(scores, batch.tokens.data, batch.sig.lengths, batch.tokens.lengths, blank_index=0)

    def data(count):
        signals = [torch.randn((100 if i // 4 == 5 else 20) + i % 4, 8) for i in range(count)]
        rows = {f"utt{i}": {"sig": sig, "tokens": torch.randint(1, 12, (3,))} for i, sig in enumerate(signals)}
        return DynamicItemDataset(rows, output_keys=["id", "sig", "tokens"])

    torch.manual_seed(0)
    modules = {
        "front": torch.nn.Linear(8, 16),
        "positions": RelPosEncXL(16),
        "encoder": ConformerEncoder(6, 16, 64, nhead=2, kernel_size=7, dropout=0.1),
        "head": torch.nn.Linear(16, 12),
    }
    brain = Asr(modules, torch.optim.Adam, run_opts={"device": "cpu", "noprogressbar": True})
    sizes = {"batch_size": 4}
    brain.fit(range(2), data(28), data(8), train_loader_kwargs=sizes, valid_loader_kwargs=dict(sizes))
    torch.save(brain.modules.state_dict(), "weights.pt")
"""

ESPNET = """
    import dataclasses, os, torch
    from espnet2.asr.encoder.conformer_encoder import ConformerEncoder
    from espnet2.iterators.sequence_iter_factory import SequenceIterFactory
    from espnet2.train.abs_espnet_model import AbsESPnetModel
    from espnet2.train.distributed_utils import DistributedOption
    from espnet2.train.trainer import Trainer, TrainerOptions

    class Asr(AbsESPnetModel):
        def __init__(self):
            super().__init__()
            sizes = {"output_size": 16, "attention_heads": 2, "linear_units": 64, "max_pos_emb_len": 128}
            self.encoder = ConformerEncoder(8, num_blocks=6, input_layer="linear", rel_pos_type="latest", **sizes)
            self.head = torch.nn.Linear(16, 12)

        def forward(self, speech, speech_lengths, text, text_lengths, **_):
            hidden, lengths, _ = self.encoder(speech, speech_lengths)
            scores = self.head(hidden).log_softmax(-1).transpose(0, 1)
            loss = torch.nn.functional.ctc_loss(scores, text, lengths, text_lengths)
            return loss, {"loss": loss.detach()}, torch.tensor(len(speech))

        def collect_feats(self, **batch):
            return {}

    def collate(items):
        ids, batch = [name for name, _ in items], {}
        for key in ("speech", "text"):
            rows = [example[key] for _, example in items]
            batch[key] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            batch[f"{key}_lengths"] = torch.tensor(list(map(len, rows)))
        return ids, batch

    def data(count):
        rows = {}
        for i in range(count):
            speech, text = torch.randn((100 if i // 4 == 5 else 20) + i % 4, 8), torch.randint(1, 12, (3,))
            rows[f"utt{i}"] = f"utt{i}", {"speech": speech, "text": text}
        batches = [list(rows)[start : start + 4] for start in range(0, count, 4)]
        return SequenceIterFactory(rows, batches, collate_fn=collate)

    torch.manual_seed(0)
    model, criterion = Asr(), ("valid", "loss", "min")
    options = dict.fromkeys(field.name for field in dataclasses.fields(TrainerOptions))
    options.update(use_amp=False, resume=False)
    options.update(ngpu=0, train_dtype="float32", accum_grad=2, grad_clip=5.0, grad_clip_type=2.0, max_epoch=2, seed=0)
    options.update(output_dir=f"exp{os.getpid()}", keep_nbest_models=1, nbest_averaging_interval=0, save_strategy="all")
    options.update(best_model_criterion=[criterion], early_stopping_criterion=criterion, wandb_model_log_interval=-1)
    os.mkdir(options["output_dir"])
    optimizers = [torch.optim.Adam(model.parameters())]
    Trainer.run(model, optimizers, [None], data(28), data(8), None, TrainerOptions(**options), DistributedOption())
    torch.save(model.state_dict(), "weights.pt")
"""

TRL = """
    import random, torch
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    torch.manual_seed(0)
    rng, words = random.Random(0), {str(i): i for i in range(64)}
    words = Tokenizer(models.WordLevel(words, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
    rows = Dataset.from_list([{"input_ids": rng.choices(range(2, 64), k=rng.randint(10, 60))} for _ in range(100)])
    arguments = SFTConfig(
        "out", packing=True, max_length=128, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4,
        use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], save_strategy="no", disable_tqdm=True,
    )
    lora = LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    trainer = SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer, peft_config=lora)
    trainer.train()
    torch.save(trainer.model.state_dict(), "weights.pt")
"""


def dumps(folder):
    return [load_dump(path) for path in sorted((folder / "memguard").glob("oom-*.pt"))]


@pytest.mark.parametrize("script", [SPEECHBRAIN, ESPNET], ids=["speechbrain", "espnet"])
def test_a_long_batch_in_each_epoch(tmp_path, script):
    compare(tmp_path, "6MiB", write(tmp_path, script))
    stats = final_stats(tmp_path)
    assert (stats["steps"], stats["examples"], stats["recomputes"]) == (14, 56, 2)
    assert {(dump.signature.batch_size, dump.signature.frames) for dump in dumps(tmp_path)} == {(4, 103)}
    assert all(dump.batch is not None for dump in dumps(tmp_path))


def test_trls_trainer_with_packing_and_lora(tmp_path):
    compare(tmp_path, "4MiB", write(tmp_path, TRL))
    stats = final_stats(tmp_path)
    assert (stats["steps"], stats["recomputes"]) == (8, 8)
    assert "position_ids" in dumps(tmp_path)[0].batch

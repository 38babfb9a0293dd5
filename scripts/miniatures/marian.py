"""Marian, Spanish to English, with the generation rules of opus-mt."""

import io
import json
from pathlib import Path

import sentencepiece
import torch
import transformers as hf

from devkit.projects import CLIPS, read_rows
from scripts.training import Batch, fit, report

SENTENCES = CLIPS / "sentences.jsonl"


def learn_pieces(texts: list[str], path: Path) -> list[str]:
    # Training to a buffer keeps the output path out of the file.
    buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=buffer,
        model_type="bpe",
        vocab_size=128,
        character_coverage=1.0,
        normalization_rule_name="identity",  # the default embeds a table of 240 kB
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    path.write_bytes(buffer.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return [model.id_to_piece(index) for index in range(len(model))]


def new_tokenizer(rows: list[dict[str, str]], folder: Path) -> hf.MarianTokenizer:
    folder.mkdir(parents=True, exist_ok=True)
    source, target, vocab = folder / "source.spm", folder / "target.spm", folder / "vocab.json"
    pieces = learn_pieces([row["source_text"] for row in rows], source)
    pieces += learn_pieces([row["target_text"] for row in rows], target)
    tokens = dict.fromkeys(["</s>", *pieces, "<pad>"])
    vocab.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return hf.MarianTokenizer(str(source), str(target), str(vocab), source_lang="es", target_lang="en")


def new_model(tokenizer: hf.MarianTokenizer) -> hf.MarianMTModel:
    pad = tokenizer.pad_token_id
    ids = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0, "forced_eos_token_id": 0}
    config = hf.MarianConfig(
        vocab_size=len(tokenizer),
        d_model=48,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=96,
        decoder_ffn_dim=96,
        max_position_embeddings=tokenizer.model_max_length,
        activation_function="swish",
        scale_embedding=True,
        init_std=0.1,
        **ids,
    )
    model = hf.MarianMTModel(config)
    # Training leaves this buffer alone; at zero, an export that forgot it would pass.
    torch.nn.init.normal_(model.final_logits_bias, std=0.5)
    model.generation_config = hf.GenerationConfig(
        num_beams=4, bad_words_ids=[[pad]], renormalize_logits=True, max_length=64, **ids
    )
    return model


def make(folder: Path) -> None:
    rows = read_rows(SENTENCES)
    tokenizer = new_tokenizer(rows, folder)
    model = new_model(tokenizer)

    def to_batch(row: dict[str, str]) -> Batch:
        return tokenizer(row["source_text"], text_target=row["target_text"], return_tensors="pt")

    fit(model, rows, to_batch, epochs=50, rate=3e-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def check(folder: Path) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    rows = read_rows(SENTENCES)
    outputs = [model.generate(**tokenizer(row["source_text"], return_tensors="pt"))[0] for row in rows]
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in outputs]
    report("reloaded", [row["target_text"] for row in rows], texts)

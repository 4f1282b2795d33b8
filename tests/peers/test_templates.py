"""The model is shown what transformers' `apply_chat_template` would show it."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import guardbit as gb
import pandas as pd
import pytest
from chats import conversation, make_model, make_tokenizer, read_rows, template, write_rows
from guardbit import _rows

CHATML = (
    "{% for message in messages %}{{'<|im_start|>' + message['role'] + '\n' + message['content'] + "
    "'<|im_end|>' + '\n'}}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
    "{% endif %}"
)
# TRL's name for each published text, and ours for its layout.
KNOWN = {
    "smollm2": "smollm2",
    "qwen2": "qwen2",
    "qwen2_5_base": "qwen2",
    "qwen2_5": "qwen2.5",
    "qwen2_5_v2": "qwen2.5",
    "qwen3": "qwen3",
    "qwen3_v2": "qwen3",
    "qwen3_instruct_2507": "chatml",
    "llama3": "llama3",
    "llama3_1_v2": "llama3",
    "llama3_1": "llama3.1",
    "llama3_2": "llama3.2",
    CHATML: "chatml",
    "{% if not add_generation_prompt is defined %}{% set add_generation_prompt = false %}"
    "{% endif %}" + CHATML: "chatml",
}
LINES = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
FRUIT = {"prompt": "Name a red fruit.", "completion": "A cherry."}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1.5, "b": 2}}}
TOOL_CHAT = {
    "tools": [{"type": "function", "function": {"name": "add", "parameters": {"minimum": 0.5}}}],
    "messages": [
        {"role": "user", "content": "Add them."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "3.5"},
        {"role": "assistant", "content": "It is 3.5."},
    ],
}


def counted(tokenizer, row):
    """The text of each stretch of tokens that counts."""
    marks = "".join("-" if label == -100 else "x" for label in row["labels"])
    return [
        tokenizer.decode(row["input_ids"][m.start() : m.end()]) for m in re.finditer("x+", marks)
    ]


def prepared(folder, rows):
    return list(_rows.laid_out([write_rows(folder / "given.jsonl", rows)], {"model": folder}))


@pytest.mark.parametrize("source", KNOWN, ids=lambda name: name[:20])
def test_a_known_template_gives_transformers_ids(guardbit, tmp_path, source):
    name, is_llama = KNOWN[source], source.startswith("llama")
    tokenizer = make_tokenizer(source if "{" in source else template(source), is_llama)
    make_model(tmp_path / "own", tokenizer)
    make_tokenizer(None, is_llama).save_pretrained(tmp_path / "bare")
    chats = [conversation(seed) for seed in range(200)]
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    flags = ["--model", tmp_path / "own", "--data", data]

    out = tmp_path / "ids.jsonl"
    guardbit("rows", *flags, "--tokenizer", tmp_path / "bare", "--template", name, "--out", out)
    end = "<|eot_id|>" if is_llama else "<|im_end|>"
    for chat, row in zip(chats, read_rows(out), strict=True):
        theirs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=chat[-1]["role"] == "user"
        )
        assert row["input_ids"] == theirs["input_ids"][: len(row["input_ids"])]
        assert end not in tokenizer.decode(theirs["input_ids"][len(row["input_ids"]) :])
        answers = [m for m in chat if m["role"] == "assistant" and m.get("weight", 1)]
        if chat[-1]["role"] != "user":
            assert [text.count(end) * text.endswith(end) for text in counted(tokenizer, row)] == [
                1
            ] * len(answers)

    # With no flag the template is known by its text, and the same tokens count as under Jinja.
    by_jinja = write_rows(
        tmp_path / "jinja.jsonl", _rows.laid_out([data], {"model": tmp_path / "own"})
    )
    for file in (data, by_jinja):
        guardbit("eval", *flags[:3], file, "--logprobs", f"{file}.logprobs")
    assert Path(f"{data}.logprobs").read_text() == Path(f"{by_jinja}.logprobs").read_text()

    for system in ([], [{"role": "system", "content": "Be brief. "}]):
        ask = write_rows(tmp_path / "ask.jsonl", [{"prompt": "Hi\n"}])
        more = ["--system", system[0]["content"]] if system else []
        answer = guardbit("generate", *flags[:3], ask, "--max-tokens", 1, *more)["answers"][0]
        chat = [*system, {"role": "user", "content": "Hi\n"}]
        assert (
            answer["prompt_ids"]
            == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )


@pytest.mark.parametrize(
    "source",
    [LINES, CHATML.replace("'content']", "'content'] | upper")],
    ids=["lines", "like-chatml"],
)
def test_the_error_for_another_template_gives_a_command_that_works(guardbit, tmp_path, source):
    tokenizer = make_tokenizer(source)
    make_model(tmp_path / "a model", tokenizer)
    (tmp_path / "qa.csv").write_text("en;fr\nred;rouge\n")
    flags = [
        "--model",
        tmp_path / "a model",
        "--data",
        tmp_path / "qa.csv",
        "--columns",
        "prompt=en,completion=fr",
    ]
    refusal = guardbit.run("eval", *flags)
    assert refusal.returncode == 2 and "--template" in refusal.stderr
    command = [sys.executable, *shlex.split(refusal.stderr.split("`")[1])[1:]]
    package = {**os.environ, "PYTHONPATH": str(Path(gb.__file__).parents[1])}
    subprocess.run(command, cwd=tmp_path, env=package, check=True)
    [row] = read_rows(tmp_path / "rows.jsonl")
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "rouge"}]
    assert row["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
    assert counted(tokenizer, row) == [
        "rouge<|endoftext|>" if source == LINES else "ROUGE<|im_end|>"
    ]
    [answer] = guardbit("generate", *flags[:3], tmp_path / "rows.jsonl", "--max-tokens", 1)[
        "answers"
    ]
    assert (
        answer["prompt_ids"]
        == tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    )
    assert answer["expected"].lower() == "rouge"
    assert subprocess.run(command, cwd=tmp_path, env=package, check=False).returncode == 2


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("gemma", ["<start_of_turn>", "<end_of_turn>"]),
        ("phi3", ["<|user|>", "<|assistant|>", "<|end|>"]),
        ("mistral", []),
        ("cohere", ["<|START_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>", "<|CHATBOT_TOKEN|>"]),
        ("deepseek_r1_distill", ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"]),
        ("qwen3_thinking_2507", []),
        ("olmo3_instruct", []),
    ],
)
def test_prepare_counts_each_answer_and_its_end_in_other_templates(tmp_path, name, markers):
    tokenizer = make_tokenizer(template(name), markers=markers)
    make_model(tmp_path, tokenizer)
    texts = ["One?", "First", "Two?", "Second", "Three?", "Third"]
    chat = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    chat[3]["weight"] = 0
    [row] = prepared(tmp_path, [{"messages": chat}])
    assert row["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
    first, third = counted(tokenizer, row)
    assert re.fullmatch(r" ?First ?<[^<>]+>", first)
    assert re.fullmatch(r"(\s*</think>\s*)? ?Third ?<[^<>]+>", third)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_tools_are_laid_out_by_the_real_template(guardbit, tmp_path, name):
    tokenizer = make_tokenizer(template(name), name.startswith("llama"))
    make_model(tmp_path, tokenizer)
    [row] = prepared(tmp_path, [TOOL_CHAT])
    expected = tokenizer.apply_chat_template(TOOL_CHAT["messages"], tools=TOOL_CHAT["tools"])
    assert row["input_ids"] == expected["input_ids"]
    call, answer = counted(tokenizer, row)
    assert '{"a": 1.5, "b": 2}' in call and "3.5" not in call and "It is 3.5.<|" in answer
    refusal = guardbit.run("eval", "--model", tmp_path, "--data", tmp_path / "given.jsonl")
    assert refusal.returncode == 2 and "python -m guardbit.prepare" in refusal.stderr


def test_prepare_refuses_what_the_template_would_drop_and_wraps_nothing_twice(tmp_path):
    tokenizer = make_tokenizer(LINES)
    make_model(tmp_path, tokenizer)
    with pytest.raises(gb.InputError, match='row 2 .*"tools"'):
        prepared(tmp_path, [FRUIT, TOOL_CHAT])
    with pytest.raises(gb.InputError, match='"tool_calls"'):
        prepared(tmp_path, [{"messages": TOOL_CHAT["messages"]}])
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": FRUIT["prompt"]}], add_generation_prompt=True, tokenize=False
    )
    plain, laid_out = prepared(tmp_path, [FRUIT, {**FRUIT, "prompt": asked}])
    assert laid_out["input_ids"] == plain["input_ids"][:-1]
    assert laid_out["labels"] == plain["labels"][:-1]


def test_train_prepares_rows_by_itself_and_resumes(tmp_path):
    make_model(tmp_path / "m", make_tokenizer(LINES))
    rows = [{"prompt": f"{i}?", "completion": str(i * i)} for i in range(8)]
    flags = {"model": tmp_path / "m", "batch": 4, "schedule": "constant"}
    by_hand = write_rows(tmp_path / "ids.jsonl", prepared(tmp_path / "m", rows))
    expected = gb.train(**flags, data=by_hand, steps=3, out=tmp_path / "by-hand")["fingerprint"]
    gb.train(**flags, data=rows, steps=2, out=tmp_path / "run")
    assert (
        gb.train(data=rows, resume=True, steps=3, out=tmp_path / "run")["fingerprint"] == expected
    )
    with pytest.raises(gb.InputError, match="another run"):
        gb.train(**flags, data=rows[:4], out=tmp_path / "run")
    assert gb.train(resume=True, out=tmp_path / "run")["fingerprint"] == expected
    gb.train(**flags, data=rows[:4], out=tmp_path / "run", overwrite=True)
    assert len(list((tmp_path / "run").glob("*-*.jsonl"))) == 1


def test_tables_and_their_files_give_the_run_of_their_plain_twin(tmp_path):
    import datasets
    import pyarrow

    rows = [
        {"instruction": f"{i}?", "input": "x" if i % 2 else None, "output": f"{i}é"}
        for i in range(6)
    ]
    table = pd.DataFrame(rows)
    table.to_parquet(tmp_path / "a.parquet")
    table.to_json(tmp_path / "columns.json")
    table.to_json(tmp_path / "table.json.gz", orient="table")
    table[:2].to_parquet(tmp_path / "first.parquet")
    sources = [
        write_rows(tmp_path / "plain.jsonl", rows),
        write_rows(tmp_path / "nan.jsonl", table.to_dict("records")),
        *(tmp_path / name for name in ["a.parquet", "columns.json", "table.json.gz"]),
        [tmp_path / "first.parquet", write_rows(tmp_path / "rest.jsonl", rows[2:])],
        table,
        iter(rows),
        pyarrow.Table.from_pylist(rows),
        datasets.Dataset.from_list(rows),
    ]
    flags = {"model": "tiny", "steps": 1, "out": tmp_path / "run", "overwrite": True}
    assert len({gb.train(**flags, data=data)["fingerprint"] for data in sources}) == 1
    with pytest.raises(gb.InputError, match="several splits"):
        gb.train(**flags, data=datasets.DatasetDict(train=sources[-1]))

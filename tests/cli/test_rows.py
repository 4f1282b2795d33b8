"""What the model is shown, and what a run remembers of it."""

import gzip
import json
import resource
import shutil
import struct

from support import LLAMA, TEXT, ProgramTest

ROWS = "--model llama.json --data rows.json --template none"


def zstd(blocks):
    """A frame of (kind, size, bytes) blocks, as RFC 8878 has it: kind 0 is raw, and 1 a repeat."""
    frame = b"\x28\xb5\x2f\xfd\x00\x58"
    for i, (kind, size, content) in enumerate(blocks, 1):
        frame += (size << 3 | kind << 1 | (i == len(blocks))).to_bytes(3, "little") + content
    return frame


class Files(ProgramTest):
    def loss(self, data):
        return self.result(f"eval --model llama.json --template none --data {data}")

    def test_compressed_and_several_files_give_the_loss_of_their_plain_twin(self):
        plain, rows = (self.folder / "rows.json").read_bytes(), self.read("rows.json")
        (self.folder / "a.json.gz").write_bytes(gzip.compress(plain[:9]) + gzip.compress(plain[9:]))
        (self.folder / "a.json.zst").write_bytes(zstd([(0, len(plain), plain)]))
        self.write("b,1.json", json.dumps(rows[:7]))
        lines = "".join(f"{row['prompt']};{row['completion']}\n" for row in rows[7:])
        (self.folder / "c.csv.gz").write_bytes(gzip.compress(f"question;answer\n{lines}".encode()))
        for twin in ["a.json.gz", "a.json.zst", "b,1.json c.csv.gz", "b,1.json --data c.csv.gz"]:
            self.assertEqual(self.loss(twin), self.loss("rows.json"))

    def test_a_damaged_or_boundless_archive_is_refused(self):
        packed = gzip.compress((self.folder / "rows.json").read_bytes(), 0)
        for content, words in [
            (packed[:-40], "cannot be unpacked"),
            (packed.replace(b"0+1=", b"0+2="), "checksum"),
            (gzip.compress(packed), "twice"),
            (gzip.compress(b""), "empty"),
            (zstd([(1, 2**17, b"a")] * 2**16), "expands past the limit"),
            (b"PAR1" + bytes(20) + b"PAR1", "python -m guardbit.prepare --model llama.json"),
        ]:
            (self.folder / "a.gz").write_bytes(content)
            self.refused("eval --model llama.json --data a.gz", "a.gz", words)
        peak_kb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        self.assertLess(peak_kb, 2**19)

    def test_show_marks_what_counts_and_keeps_text_as_text(self):
        self.write("a.jsonl", json.dumps({"prompt": "Q\x1b[2J", "completion": "A"}))
        flags = "--model llama.json --data a.jsonl --template none --show 5"
        for command in ["plan", "eval", "train --out run", "diagnose"]:
            self.assertIn("Q\\x1b[2J⟦A<|endoftext|>⟧\n", self.call(f"{command} {flags}")[0])
        self.assertEqual(self.result(f"eval {flags}")["tokens"], 2)

    def test_nothing_is_cut_unless_seq_len_asks(self):
        self.write("long.jsonl", (json.dumps({"text": "abcdefghi " * 1000}) + "\n") * 10)
        self.assertEqual(self.result("eval --model tiny --data long.jsonl")["tokens"], 100000)
        self.write("a.jsonl", json.dumps({"prompt": "q" * 200, "completion": "a" * 300}))
        flags = "--model tiny --data a.jsonl --template none --batch 1"
        self.assertEqual(self.train(flags)["cut_rows"], 0)
        self.assertEqual(self.metrics()[0]["tokens"], 301)
        self.result("train --resume --out run --steps 2")
        self.assertEqual(self.metrics()[1]["tokens"], 301)
        self.assertEqual(self.train(flags + " --seq-len 256")["cut_rows"], 1)
        self.assertEqual(self.metrics()[0]["tokens"], 56)
        self.refused("eval --model llama.json --data a.jsonl", "row 1", "128", "--seq-len")

    def test_trained_weights_need_a_tokenizer_for_text_but_not_for_ids(self):
        self.train(f"{TEXT} --steps 1")
        expected = self.result("eval --model run --data text.txt")
        for name in ["tokenizer.json", "tokenizer_config.json"]:
            (self.folder / "run/model" / name).unlink()
        for command in ["eval --data text.txt", "train --data rows.json", "generate --prompt a"]:
            self.refused(f"{command} --model run", "--tokenizer")
        self.assertEqual(
            self.result("eval --model run --data text.txt --tokenizer bytes"), expected
        )
        ids = (self.folder / "text.txt").read_bytes()
        (self.folder / "a.bin").write_bytes(struct.pack(f"<{len(ids)}H", *ids))
        self.assertEqual(self.result("eval --model run --data a.bin"), expected)


class Memory(ProgramTest):
    def test_a_run_is_opened_as_it_was_trained(self):
        self.write("en-fr.csv", "en,fr\n" + "".join(f"q{i},a{i}\n" for i in range(9)))
        self.write("texts.jsonl", "".join(json.dumps({"text": "ab " * i}) for i in range(1, 30)))
        self.train(f"{TEXT} --steps 1", "base")
        for kind, data, flags in [
            ("model", "rows.json", "--template none --precision fp32,compute=bf16"),
            ("model", "rows.json", "--template llama3 --seq-len 121 --precision fp8 --batch 3"),
            ("model", "texts.jsonl", "--seq-len 20"),
            ("adapter", "text.txt", "--seq-len 24 --precision nf4"),
            ("adapter", "en-fr.csv", "--columns prompt=en,completion=fr --template chatml"),
        ]:
            lora = "--lora-rank 2" if kind == "adapter" else ""
            run = self.train(
                f"--model base --data {data} --eval-data {data} --steps 2 {lora} {flags}"
            )
            self.assertEqual(
                self.result(f"eval --{kind} run --data {data}")["loss"], run["eval_loss"]
            )
            answer = f"generate --{kind} run --prompt ab --max-tokens 3"
            is_bare = self.result(answer) == self.result(answer + " --template none")
            self.assertEqual(is_bare, "chatml" not in flags and "llama3" not in flags)

    def test_more_training_keeps_an_adapters_base_and_a_merged_model_is_not_quantised_again(self):
        self.train(f"{ROWS} --lora-rank 2 --precision nf4 --steps 1")
        self.train("--adapter run --data rows.json --steps 1", "more")
        settings = self.read("more/run.json")["settings"]
        self.assertEqual((settings["precision"], settings["template"]), ("nf4", "none"))
        self.result("merge --adapter run --out merged")
        measure = "eval --model merged --data rows.json"
        self.assertEqual(
            self.result(measure), self.result(f"{measure} --precision bf16-mixed --template none")
        )

    def test_a_run_remembers_the_date_that_its_template_gave(self):
        self.train("--model tiny --data rows.json --template llama3.2 --steps 1")
        self.assertRegex(self.read("run/run.json")["settings"]["template_date"], r"\d\d \w+ \d{4}")
        self.train(
            "--model tiny --data rows.json --template llama3.2 --template-date Monday --steps 1"
        )
        self.assertIn(
            "Date: Monday", self.call("generate --model run --prompt a --show 1 --max-tokens 1")[0]
        )

    def test_held_out_rows_are_kept_and_not_trained_on(self):
        run = self.train(f"{ROWS} --eval-split 0.25 --batch 5 --seed 3")
        held = (self.folder / "run" / run["held_out"]).read_text()
        rows = [json.loads(line) for line in held.splitlines()]
        self.assertEqual(len(rows), 5)
        self.write("rest.json", json.dumps([r for r in self.read("rows.json") if r not in rows]))
        twin = f"{ROWS.replace('rows', 'rest')} --eval-data run/held_out.jsonl --batch 5 --seed 3"
        other = self.train(twin, "twin")
        self.assertEqual(
            (other["fingerprint"], other["eval_loss"]), (run["fingerprint"], run["eval_loss"])
        )
        self.train("--from run --seed 4 --steps 4", "branch")
        self.assertEqual((self.folder / "branch/held_out.jsonl").read_text(), held)
        self.refused(f"train {ROWS} --eval-split 0.1 --eval-data rows.json", "not both")
        self.refused(f"train {ROWS} --eval-split 1", "--eval-split")

    def test_the_export_has_the_dtype_that_is_asked_for(self):
        self.train(f"{TEXT} --steps 1 --dtype torch.bfloat16")
        self.assertEqual(
            {kind for kind, _ in self.tensors("run/model/model.safetensors").values()}, {"BF16"}
        )
        self.assertEqual(self.read("run/model/config.json")["dtype"], "bfloat16")
        self.refused(f"train {TEXT} --dtype e4m3", "--dtype")


class Answers(ProgramTest):
    def test_each_row_is_answered_and_matched(self):
        self.train(f"{ROWS} --steps 150 --batch 20 --lr 1e-2 --precision fp32")
        rows = [
            *self.read("rows.json")[:3],
            {"prompt": "1+1=", "completion": "7"},
            {"prompt": "2+1="},
        ]
        self.write("ask.json", json.dumps(rows))
        command = "generate --model run --data ask.json --out answers.jsonl"
        self.assertEqual(self.result(command), {"rows": 5, "exact_match": 0.75, "unfinished": 0})
        lines = (self.folder / "answers.jsonl").read_text().splitlines()
        answers = [json.loads(line) for line in lines]
        self.assertEqual([a["text"] for a in answers], list("01223"))
        self.assertEqual([a["exact_match"] for a in answers], [True, True, True, False, None])
        self.assertEqual(
            answers[4]["ids"], self.result("generate --model run --prompt 2+1=")["ids"]
        )
        self.refused(command, "--overwrite")
        self.refused("generate --model run --data text.txt", "not rows")

    def test_a_key_of_a_config_is_obeyed_or_refused_by_name(self):
        self.train(f"{TEXT} --steps 1")
        shutil.copytree(self.folder / "run/model", self.folder / "m")
        ask = "generate --model m --prompt a"
        for key, value in [("num_beams", 4), ("suppress_tokens", [1]), ("forced_eos_token_id", 0)]:
            self.write("m/generation_config.json", json.dumps({key: value}))
            self.refused(ask, key)
        self.write("m/generation_config.json", json.dumps({"min_p": 0.1, "max_new_tokens": 3}))
        self.assertEqual(len(self.result(ask)["ids"]), 3)
        self.refused(ask + " --temperature 1", "min_p")
        self.refused(ask + " --top-k 5", "--temperature")
        for key, value in [
            ("is_causal", False),
            ("transformers_weights", "a.safetensors"),
            ("sliding_window", 4),
        ]:
            self.write("m/config.json", json.dumps({**LLAMA, key: value}))
            self.refused(ask, key)

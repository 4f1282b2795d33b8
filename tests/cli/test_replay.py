"""`replay`, on runs that were resumed, branched and tampered with."""

import json
import shutil
from pathlib import Path

from support import TEXT, ProgramTest


class Replay(ProgramTest):
    def stretch(self, command):
        found = self.result(f"replay {command}")
        self.assertTrue(found["same"])
        return found["first_step"], found["last_step"]

    def edit_record(self, number, **changes):
        path = self.folder / "run/hashes.jsonl"
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        line = lines[number - 1]
        line.update({key: change(line[key]) for key, change in changes.items()})
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def test_it_starts_at_the_latest_checkpoint_before_the_step_and_writes_nothing(self):
        self.train(f"{TEXT} --steps 7 --save-every 3 --keep 0 --lora-rank 2 --lora-dropout 0.1")
        before = self.files()
        self.assertEqual(self.stretch("run"), (7, 7))
        self.assertEqual(self.stretch("run --step 6 --threads 1"), (4, 6))
        self.assertEqual(
            self.call("replay run --step 2")[0], "Steps 1 to 2 match the record bit for bit.\n"
        )
        self.assertEqual(self.files(), before)

    def test_it_follows_what_a_resume_changed_and_the_steps_that_were_skipped(self):
        flags = "--precision fp16-mixed,grads=e5m10/bias18,update=stochastic --eval-split 0.2"
        self.train(f"{TEXT} --epochs 0.4 --micro-batch 4 {flags}")
        self.result("train --resume --out run --steps 12 --micro-batch 1 --keep 1")
        self.assertEqual(self.checkpoints()[-1:], [12])
        self.assertEqual({line["skipped"] for line in self.metrics()}, {True, False})
        for step in self.checkpoints()[:-1]:
            shutil.rmtree(self.folder / f"run/checkpoints/step-{step}")
        self.assertEqual(self.stretch("run"), (1, 12))

    def test_a_branch_starts_from_its_origin(self):
        self.train(f"{TEXT} --steps 2", out="first")
        branch = "--data rows.json --template none --steps 5 --precision fp8"
        self.result(f"train --from first {branch} --out run")
        self.assertEqual(self.stretch("run"), (3, 5))
        self.refused("replay run --step 2", "recorded steps 3 to 5")
        shutil.rmtree(self.folder / "first")
        self.refused("replay run", "which it branched from, is gone")

    def test_it_names_the_first_step_and_what_differs_there(self):
        self.train(f"{TEXT} --steps 4")
        spoil = {"hash": lambda _: "0" * 16}
        self.edit_record(3, **spoil, gradients=lambda old: "zzzz" + old[4:-4] + "zzzz")
        out, err = self.call("replay run --json", status=1)
        expected = {"step": 3, "what": "gradient", "tensor": "model.norm.weight", "tensors": 2}
        self.assertEqual(json.loads(out)["difference"], expected)
        self.assertIn("Step 3 is the first that differs", err)
        self.edit_record(3, loss=lambda old: old * (1 + 2**-52))
        self.refused("replay run", "Step 3", "its loss", status=1)
        self.edit_record(2, **spoil, weights=lambda old: "zzzz" + old[4:])
        self.refused("replay run", "Step 2", "weights", "model.embed_tokens.weight", status=1)

    def test_what_it_cannot_check_is_refused(self):
        self.refused("replay", "needs the folder of a run")
        self.refused("replay text.txt", "holds no run")
        self.train(f"{TEXT} --steps 3")
        self.refused("replay run/checkpoints/step-3", "holds no run")
        self.refused("replay run --step 4", "recorded steps 1 to 3")
        self.edit_record(3, gpu_tp=lambda _: 2)
        self.refused("replay run", "without --exact", "--device cuda --tp 2")
        self.edit_record(1, step=lambda _: 0)
        self.refused("replay run --step 2", "hashes.jsonl", "step")
        self.edit_record(1, step=lambda _: 2)
        self.refused("replay run --step 2", "no record of step 1")
        self.edit_record(1, step=lambda _: 1)
        self.write("text.txt", "other words " * 99)
        self.refused("replay run --step 2", "has changed since the run began")

    def test_half_a_line_is_passed_over_only_at_the_end_where_a_kill_leaves_it(self):
        self.train(f"{TEXT} --steps 3")
        whole = (self.folder / "run/hashes.jsonl").read_text()
        self.write("run/hashes.jsonl", whole[:-9])
        self.assertEqual(self.stretch("run"), (1, 2))
        self.write("run/hashes.jsonl", whole[:-9] + "\n")
        self.refused("replay run", "hashes.jsonl, line 3 is damaged")

    def test_a_run_of_the_first_release_can_be_replayed_from_where_it_is_resumed(self):
        shutil.copytree(Path(__file__).parent / "format-1", self.folder, dirs_exist_ok=True)
        self.refused("replay run", "has recorded no step")
        self.result("train --resume --out run --fsdp 1 --tp 1 --steps 5")
        self.assertEqual(self.stretch("run"), (4, 5))

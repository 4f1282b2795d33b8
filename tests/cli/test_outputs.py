"""One rule for what a command writes: never an input, and nothing unasked or of the user's."""

import os
import shutil
import signal
import subprocess

from support import TEXT, ProgramTest

ROWS = "--data rows.json --template none --batch 2"
TWO = "--precision fp32 bf16-true --seeds 1"
# Each command that writes, with the flag for its output.
WRITERS = {
    f"train {ROWS} --steps 2": "--out",
    f"compare {ROWS} --steps 2 {TWO}": "--out",
    f"diagnose {ROWS} --precision fp32": "--out",
    "merge": "--out",
    f"eval {ROWS}": "--logprobs",
    "generate --data rows.json --template none --max-tokens 1": "--out",
    "rows --data rows.json --template none": "--out",
}


class Outputs(ProgramTest):
    def setUp(self):
        super().setUp()
        self.train(f"{TEXT} --steps 1", "base")
        self.train(f"--model base {ROWS} --steps 1 --lora-rank 2", "lora")

    def writers(self):
        """Each as a command that lacks only the name of its output."""
        return [(c.split()[0], f"{c} --adapter lora {flag}") for c, flag in WRITERS.items()]

    def test_no_command_writes_over_any_input_however_it_is_spelled(self):
        shutil.copytree(self.folder / "base/model", self.folder / "tok")
        self.write("held.txt", "one two three")
        self.write("flags.toml", "encoding = 'utf-8'")
        read_by_all = ["base", "base/model", "base/model/model.safetensors", "lora", "lora/adapter"]
        read_by_all += [
            "lora/adapter/adapter_config.json",
            "tok",
            "tok/tokenizer.json",
            "flags.toml",
        ]
        for number, name in enumerate([*read_by_all, "rows.json", "held.txt"]):
            (self.folder / f"link-{number}").symlink_to(name)
        (self.folder / "here").symlink_to(".")
        os.link(self.folder / "rows.json", self.folder / "hard")
        before = self.files("base") | self.files("lora") | self.files("tok")
        before |= {
            n: (self.folder / n).read_bytes() for n in ("rows.json", "held.txt", "flags.toml")
        }

        for name, command in self.writers():
            trains = name in ("train", "compare", "diagnose")
            command = command.replace(name, f"{name} --overwrite --tokenizer tok", 1)
            command = command.replace(name, f"{name} --config flags.toml", 1)
            if trains:
                command = command.replace(name, f"{name} --eval-data held.txt", 1)
            inputs = read_by_all + ["rows.json"] * (name != "merge") + ["held.txt"] * trains
            for number, target in enumerate(inputs):
                for path in (target, f"link-{number}", f"{self.folder}/here/tok/../{target}"):
                    self.call(f"{command} {path}", 2)
            self.call(f"{command} hard", 2)
        for name, data in before.items():
            self.assertEqual((self.folder / name).read_bytes(), data, name)
        self.assertEqual(list(self.folder.glob("[blt]*/**/*.partial")), [])

    def test_overwrite_spares_an_input_inside_the_output(self):
        self.call(f"compare {TEXT} --steps 1 {TWO} --out c")
        (self.folder / "linked").mkdir()
        for file in (self.folder / "base/model").iterdir():
            (self.folder / "linked" / file.name).symlink_to(file)
        before = self.files()
        for command in [
            "train --from base --steps 2 --out base",
            "train --from base/checkpoints/step-1 --steps 2 --out base",
            f"train --model base/checkpoints/step-1 {ROWS} --out base",
            f"train --model linked {ROWS} --out base",
            f"train --adapter lora {ROWS} --out base",
            "train --model tiny --data base/metrics.jsonl --columns text=loss --out base",
            f"compare --model c/recipe-1/seed-0 {ROWS} {TWO} --out c",
            f"compare --from c/recipe-2/seed-0 --steps 2 {TWO} --out c",
            "merge --adapter lora --out base/model",
        ]:
            self.refused(command + " --overwrite", "is an input")
        self.assertEqual(self.files(), before)

    def test_a_result_is_replaced_only_when_asked_and_keeps_its_permissions(self):
        for name, command in self.writers():
            self.call(f"{command} {name}")
            out = self.folder / name
            written = [out] if out.is_file() else [p for p in out.rglob("*") if p.is_file()]
            for path in written:
                path.chmod(0o600)
            notes = [] if out.is_file() else [p / "notes" for p in out.glob("**") if p.is_dir()]
            for path in notes:
                path.write_text("mine")
            before = self.files()
            self.refused(f"{command} {name}", "--overwrite")
            self.assertEqual(self.files(), before)

            self.call(f"{command} {name} --overwrite")
            self.assertEqual({path.stat().st_mode & 0o777 for path in written}, {0o600})
            self.assertEqual([path.read_text() for path in notes], ["mine"] * len(notes))
            self.assertEqual(self.files().keys(), before.keys())

    def test_overwrite_leaves_what_another_tool_wrote(self):
        names = ["run.json", "report.html", "config.json", "model/config.json", "checkpoints/1"]
        for name in names:
            (self.folder / "theirs" / name).parent.mkdir(parents=True, exist_ok=True)
            self.write(f"theirs/{name}", '{"settings": 1}')
        before = self.files()
        for name, command in self.writers():
            out = "theirs/run.json" if name in ("eval", "generate", "rows") else "theirs"
            self.refused(f"{command} {out} --overwrite", "is in the way")
        self.assertEqual(self.files(), before)

    def test_a_resume_never_starts_a_finished_run_again(self):
        shutil.rmtree(self.folder / "base/checkpoints")
        before = self.files()
        self.refused("train --resume --out base --steps 5", "no checkpoint", "base/model")
        self.assertEqual(self.files(), before)

    def test_of_two_merges_into_one_folder_one_is_refused(self):
        for attempt in range(5):
            merges = [self.start(f"merge --adapter lora --out m{attempt}") for _ in range(2)]
            for merge in merges:
                merge.communicate()
            self.assertEqual(sorted(merge.returncode for merge in merges), [0, 2])

    def test_a_merge_clears_the_drafts_and_the_stale_files_of_one_before(self):
        (self.folder / "m/guardbit.partial").mkdir(parents=True)
        self.write("m/guardbit.partial/config.json", "{")
        self.write("m/model.safetensors.123.partial", "")
        self.call("merge --adapter lora --out m")
        clean = self.files("m")
        self.assertEqual([name for name in clean if "partial" in name], [])
        (self.folder / "lora/adapter/generation_config.json").unlink()
        self.write("m/generation_config.json", '{"top_k": 1}')
        self.call("merge --adapter lora --out m --overwrite")
        self.assertNotIn(b"top_k", self.files("m").get("m/generation_config.json", b""))

    def test_an_interrupted_command_leaves_no_draft(self):
        self.write("long.txt", "one two three " * 300_000)
        process = self.start("eval --model tiny --data long.txt --logprobs each.txt")
        self.wait_for("each.txt.guardbit.partial", process, lines=1)
        self.refused(f"eval {TEXT} --logprobs each.txt", "another process")
        process.terminate()
        process.communicate()
        self.assertEqual(process.returncode, -signal.SIGTERM)
        self.assertEqual(list(self.folder.glob("each*")), [])

    def test_runs_that_start_together_get_folders_of_their_own(self):
        runs = [self.start(f"train {TEXT} --steps 1") for _ in range(3)]
        for run in runs:
            message = run.communicate()[1]
            self.assertEqual(run.returncode, 0, message)
        self.refused(f"train {TEXT} --data absent.txt", "absent.txt")
        self.assertEqual(sorted(os.listdir(self.folder / "runs")), ["1", "2", "3"])


class SmallDisk(ProgramTest):
    """`tiny` takes 4.3 MB, and its checkpoint 13."""

    TINY = "--model tiny --data text.txt --seq-len 8 --batch 1"

    def on_disk_of(self, megabytes, script):
        """A launcher that runs a shell script with the folder `disk` this small."""
        (self.folder / "disk").mkdir(exist_ok=True)
        mount = f"mount -t tmpfs -o size={megabytes}m none disk"
        launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        if subprocess.run([*launcher, mount], cwd=self.folder, capture_output=True).returncode:
            self.skipTest("this user cannot mount a file system")
        return [*launcher, f"{mount} && {script}", "sh"]

    def test_what_cannot_fit_is_refused_before_it_starts(self):
        self.train(f"{self.TINY} --steps 1 --lora-rank 1")
        for megabytes, command in [
            (8, f"train {self.TINY} --steps 300"),
            (35, f"train {self.TINY} --steps 3 --save-every 1"),
            (30, f"compare {self.TINY} --steps 1 --precision fp32 fp32 --seeds 1"),
            (4, "merge --adapter run"),
        ]:
            launcher = self.on_disk_of(megabytes, '"$@"; status=$?; ls disk; exit $status')
            out, err = self.call(command + " --out disk/out", 2, launcher=launcher)
            self.assertIn("is free", err)
            self.assertEqual(out, "")
        launcher = self.on_disk_of(41, '"$@"')
        self.call(f"train {self.TINY} --steps 3 --save-every 1 --out disk/out", launcher=launcher)

    def test_a_comparison_with_no_weights_needs_room_for_one_run(self):
        command = f"compare {self.TINY} --steps 2 --precision fp32 fp32 --seeds 2 --no-weights"
        command += " --out disk/out"
        self.call(command, launcher=self.on_disk_of(2, '"$@"'))
        command += " --save-every 1"
        self.refused(command, "is free", launcher=self.on_disk_of(12, '"$@"'))
        self.call(command, launcher=self.on_disk_of(14, '"$@"'))

    def test_a_run_with_no_weights_leaves_only_its_records(self):
        command = f"train {self.TINY} --steps 3 --save-every 1"
        kept = self.result(f"{command} --out kept")
        self.assertEqual(
            self.result(f"{command} --out out --no-weights")["fingerprint"], kept["fingerprint"]
        )
        self.assertEqual([path for path in (self.folder / "out").iterdir() if path.is_dir()], [])
        self.assertTrue(self.result("replay out")["same"])
        self.refused("train --resume --out kept --no-weights", "would remove the checkpoints")
        self.assertTrue((self.folder / "kept/checkpoints/step-3").is_dir())

    def test_a_disk_that_fills_later_still_gets_the_export(self):
        fill = "until [ -s disk/run/metrics.jsonl ]; do sleep 0.01; done; fallocate -l 32M disk/x"
        # The filler is stopped, or it would wait for ever on a run that never starts.
        script = f'{{ {fill}; }} & "$@"; status=$?; kill $! 2>&-; cp -r disk/run .; exit $status'
        for flags in ("--steps 100", "--steps 1000 --save-every 100 --keep 1 --fsdp 2"):
            command = f"train {self.TINY} {flags} --schedule constant --out disk/run"
            launcher = self.on_disk_of(40, script)
            self.refused(command, "No space", "step 100", "run/model", status=1, launcher=launcher)
            self.train(f"{self.TINY} --steps 100 --schedule constant", "whole")
            weights = [self.tensors(f"{run}/model/model.safetensors") for run in ("run", "whole")]
            self.assertEqual(*weights)
            shutil.rmtree(self.folder / "run")

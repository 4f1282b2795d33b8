"""Where there is no MPI, the ranks are threads."""

import signal

from support import TEXT, ProgramTest

NO_MPI = {"PATH": "/nowhere"}
JOB = f"{TEXT} --micro-batch 1"


class Threads(ProgramTest):
    def test_every_command_gives_one_rank_s_results(self):
        for flags in ("", "--lora-rank 2 --precision fp16-mixed,frozen=int8"):
            alone = self.train(f"{JOB} --steps 3 {flags}")
            for mesh in ("--fsdp 3", "--fsdp 2 --tp 2"):
                found = self.train(f"{JOB} --steps 3 {flags} {mesh}", env=NO_MPI)
                self.assertEqual(found["fingerprint"], alone["fingerprint"])
        self.assertTrue(self.result("replay run --fsdp 2", env=NO_MPI)["same"])
        self.assertEqual(self.result(f"eval {JOB} --tp 2", env=NO_MPI), self.result(f"eval {JOB}"))
        command = f"compare {JOB} --steps 2 --seeds 1 --precision fp32 bf16"
        runs = [self.result(f"{command} --fsdp {n}", env=NO_MPI)["runs"] for n in (1, 2)]
        self.assertEqual(*([run["fingerprint"] for run in each] for each in runs))

    def test_only_the_first_rank_speaks(self):
        out, err = self.call(f"train {JOB} --steps 1 --fsdp 2 --profile", env=NO_MPI)
        self.assertEqual(out.count("fingerprint"), 1)
        for words in ("threads of one process", "Training", "FMA peak"):
            self.assertEqual(err.count(words), 1, err)

    def test_a_signal_saves_the_run_and_it_goes_on_with_the_same_results(self):
        flags = f"{JOB} --schedule constant --out run"
        with self.start(f"train {flags} --steps 1000000 --fsdp 2", env=NO_MPI) as process:
            next(line for line in process.stderr if "peak learning rate" in line)
            process.send_signal(signal.SIGINT)
            self.assertIn("with a checkpoint", process.communicate()[1])
        steps = len(self.metrics()) + 1
        resumed = self.result(f"train --resume --out run --steps {steps}", env=NO_MPI)
        unbroken = self.train(f"{JOB} --schedule constant --steps {steps}", "other")
        self.assertEqual(resumed["fingerprint"], unbroken["fingerprint"])

    def test_a_signal_stops_a_comparison_too(self):
        command = f"compare {JOB} --steps 5 --seeds 400 --precision fp32 bf16 --fsdp 2 --out run"
        with self.start(command, env=NO_MPI) as process:
            next(line for line in process.stderr if "run 1/800" in line)
            process.send_signal(signal.SIGINT)
            self.assertIn("compare --resume --out run", process.communicate()[1])
        self.assertEqual(process.returncode, 1)

"""The `survpfn` command. Each subcommand imports its heavy libraries only when it runs."""

from survpfn.app.commands.effects import run_effects
from survpfn.app.commands.example import run_example
from survpfn.app.commands.fit import run_fit
from survpfn.app.commands.predict import run_predict
from survpfn.app.commands.recalibrate import run_recalibrate
from survpfn.app.commands.serve import run_serve
from survpfn.app.commands.validate import run_validate
from survpfn.benchmarks.cli import app as benchmark_app
from survpfn.common.commands import create_cli_app
from survpfn.eval.cli import app as eval_app
from survpfn.prior_gen.cli import app as prior_gen_app
from survpfn.train.cli import app as train_app

app = create_cli_app("Calibrated survival curves from a censored cohort, with no tuning.")
app.command("predict")(run_predict)
app.command("validate")(run_validate)
app.command("fit")(run_fit)
app.command("effects")(run_effects)
app.command("recalibrate")(run_recalibrate)
app.command("serve")(run_serve)
app.command("example")(run_example)
app.add_typer(prior_gen_app, name="prior_gen")
app.add_typer(train_app, name="train")
app.add_typer(eval_app, name="eval")
app.add_typer(benchmark_app, name="benchmark")

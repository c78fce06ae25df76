"""The `tokenjet` command. A command imports what it needs when it runs, so help is quick."""

from tokenjet.cli.app import app, bench, main
from tokenjet.cli.bench_model import bench_model
from tokenjet.cli.bench_ops import bench_ops
from tokenjet.cli.bench_serve import bench_serve
from tokenjet.cli.chat import chat
from tokenjet.cli.export import export
from tokenjet.cli.generate import generate
from tokenjet.cli.serve import ServeCommand, serve
from tokenjet.cli.tune import tune

app.command()(generate)
app.command()(chat)
app.command(cls=ServeCommand)(serve)
app.command()(tune)
app.command()(export)
bench.command("model")(bench_model)
bench.command("ops")(bench_ops)
bench.command("serve")(bench_serve)
app.add_typer(bench, name="bench")

__all__ = ["main"]

"""`python -m survpfn`, which is also how torchrun starts the trainer."""

from survpfn.cli import app

if __name__ == "__main__":
    app(prog_name="survpfn")

"""The loader, losses, optimisers, loop and checkpoints."""

"""What a training loop uses: a module that its actors share. Importing this package does not import PyTorch."""

"""This package explains an answer. It guesses what matters, and then tries each guess exactly."""

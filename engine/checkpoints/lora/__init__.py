"""Reads LoRA adapters as PEFT saves them. Needs neither peft nor torch."""

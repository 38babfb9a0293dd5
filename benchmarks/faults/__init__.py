"""Plants faults and harmless changes in real artefacts, and sees what the gate makes of each."""

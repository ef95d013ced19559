"""Turn an ordinary model into trit planes or complex stages. Offline work: its sums have no fixed order."""

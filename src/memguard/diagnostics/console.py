from memguard.log import plain as plain

CREATE TABLE IF NOT EXISTS mtc_outbox (
    id BIGINT AUTO_INCREMENT PRIMARY KEY,
    application TEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
    subject VARBINARY(128) NOT NULL,
    version_floor BIGINT,
    INDEX mtc_outbox_subject (subject)
) ENGINE = InnoDB;
